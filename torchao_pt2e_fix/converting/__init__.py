"""What we add to torchao's convert, apart from what `writes/` and `norms/` do there.

trained_scales.py   keeps the scales of QAT
biases.py           raises the scales at which a bias overflows
fences.py           dq -> pool (kept in float)    becomes    dq -> alias -> pool
saved_scales.py     saves the scales with the state
dropped.py          drops the float weights that are no longer read
"""
