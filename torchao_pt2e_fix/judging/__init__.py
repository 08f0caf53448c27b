"""Compare a model's outputs with the float model's, counting only what carries information.

reference.py runs the float model, and finds the axis that holds each output's samples
origins.py   which tensor each entry of an output came from, or that the model filled it in
entries.py   which entries matter: not those that are filled in, masked or infinite
signal.py    how much those entries vary, since a constant offset tells nothing
scoring.py   the errors, and from them the dB of each output
"""
