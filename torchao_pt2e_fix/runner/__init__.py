"""`python -m torchao_pt2e_fix`: run an unmodified program, and its children, with our steps.

`__main__` checks the arguments, puts them in the environment, and starts `startup/launch.py` in
its own place. The files in `startup/` import neither torch nor this package. They wait for the
program to import torchao's PT2E flow, and then call `session.start`.
"""
