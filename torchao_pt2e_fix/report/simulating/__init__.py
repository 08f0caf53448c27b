"""Run a prepared model without changing it: in float, with some sites quantized, or converted.

replica.py      a copy of the model with a gate in the place of each observer
probing.py      the float pass that records each tensor's range
simulation.py   passes with any of the sites quantized, scored against float
segments.py     bounds the memory of a backward pass
"""
