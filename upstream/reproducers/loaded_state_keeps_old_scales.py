"""A strict load of a converted model's state_dict keeps the scales of the model that loads it.

Expected: the loading model gives the saved one's outputs, or the load fails.
Actual:   "All keys matched successfully", and the outputs differ.
At fault: `convert_pt2e`, which writes per-tensor scales into the graph and not into the state.

torchao may see this as a request for a feature, since `torch.export.save` does keep the scales.
"""

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

net, x = nn.Linear(4, 4), torch.randn(8, 4)


def converted(calibration):
    config = x86.get_default_x86_inductor_quantization_config()
    model = torch.export.export(net, (x,)).module()
    model = prepare_pt2e(model, x86.X86InductorQuantizer().set_global(config))
    model(calibration)
    return convert_pt2e(model)


saved, restored = converted(x), converted(x / 100)
print(restored.load_state_dict(saved.state_dict(), strict=True))
error = (restored(x) - saved(x)).abs().max().item()
assert error == 0, f"Reproduced: {error=}"
