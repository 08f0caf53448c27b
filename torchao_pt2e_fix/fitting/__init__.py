"""Choose quantization parameters from data. The graph and the size of the file stay the same.

    ranges.py     `fit_ranges`: the activations' scales and zero points
    weights.py    `convert_pt2e(fit_weights=...)`: the weights' integers

Both are judged on samples that they have not seen, which `holding_out.py` chooses.
"""
