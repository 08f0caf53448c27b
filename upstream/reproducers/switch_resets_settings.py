"""Moving an exported model to eval or train mode resets eps, momentum and dropout's p.

Expected: momentum=0.03, eps=0.001 and p=0.1, as the model was built.
Actual:   momentum=0.1, eps=1e-05 and p=0.5.
At fault: `_replace_batchnorm` and `_replace_dropout`, in pt2e/export_utils.py.
"""

import torch
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval, move_exported_model_to_train

net = nn.Sequential(nn.BatchNorm2d(3, eps=1e-3, momentum=0.03), nn.Dropout(0.1))
model = torch.export.export(net, (torch.randn(2, 3, 4, 4),)).module()
move_exported_model_to_eval(model)
move_exported_model_to_train(model)

arguments = {node.target: node.args for node in model.graph.nodes}
momentum, eps = arguments[torch.ops.aten.batch_norm.default][6:8]
p = arguments[torch.ops.aten.dropout.default][1]
assert (momentum, eps, p) == (0.03, 1e-3, 0.1), f"Reproduced: {momentum=}, {eps=}, {p=}"
