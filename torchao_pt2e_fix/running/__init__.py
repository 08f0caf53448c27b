"""The one way to run a prepared model over batches. Calibration, the fits and the report use it.

batches.py       turns batches, as people have them, into the model's arguments
passes.py        the loop over them, with its seeds and its progress bar
state.py         undoes what a pass does to buffers, inputs and random generators
run.py           one pass, with a function in the place of each observer, in loop bodies too
quantizing.py    such functions: they quantize as convert will, and each weight only once
derivatives.py   a pass with gradients, though some ops have none
"""
