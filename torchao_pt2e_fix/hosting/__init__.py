"""How our steps are hung into torchao's own functions.

`install`, `hooks` and `older_layouts` stand above the pipeline, and run it. `compat` stands below
everything: it has each private name of torch and torchao, and each difference between releases.
"""
