"""A decoder's prefill and decode take one state, and so share their weights and their scales."""

import pytest
import torch

import torchao_pt2e_fix as fix
from harness.backends.lowering import is_old_executorch
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.decoders import LENGTH, WIDTH, Decoder
from torchao_pt2e_fix.compat.tensors import tree_leaves

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes"),
]


class Methods:
    def __init__(self, name):
        self.net, self.backend = Decoder().eval(), BACKENDS[name]
        self.prompts = [(torch.randn(1, LENGTH, WIDTH),) for _ in range(24)]
        self.steps = [(torch.randn(1, 1, WIDTH), self.net(*x)[1]) for x in self.prompts]

    def calibrated(self, batches):
        exported = self.backend.export(self.net, batches[0])
        return fix.calibrate(fix.prepare_pt2e(exported, self.backend.quantizer()), batches)

    def file(self, prefill, decode):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        programs = {
            "prefill": torch.export.export(prefill, self.prompts[0]),
            "decode": torch.export.export(decode, self.steps[0]),
        }
        edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
        return edge.to_executorch().buffer


def test_a_file_with_two_fitted_methods_stores_the_weights_once():
    from executorch.runtime import Runtime

    methods = Methods("xnnpack-by-channel")
    prefill = fix.convert_pt2e(methods.calibrated(methods.prompts), fit_weights=methods.prompts)
    decode = fix.convert_pt2e(methods.calibrated(methods.steps), fit_weights=methods.steps)
    apart = len(methods.file(prefill, decode))
    decode.load_state_dict(prefill.state_dict())
    file = methods.file(prefill, decode)
    weights = sum(x.numel() for x in methods.net.parameters() if x.ndim == 2)
    assert apart - len(file) > 0.9 * weights
    program = Runtime.get().load_program(file)
    _, *cache = program.load_method("prefill").execute(methods.prompts[1])
    logits, *_ = program.load_method("decode").execute([methods.steps[1][0], *cache])
    assert snr(methods.net(*methods.steps[1])[0], logits) > 25


@pytest.mark.parametrize("converts", [False, True], ids=["prepared", "converted"])
@pytest.mark.parametrize("name", ["xnnpack", "ethos-u"])
def test_decode_reads_the_cache_at_the_scale_that_prefill_wrote(name, converts):
    methods = Methods(name)
    quiet = [(x / 4, [(k / 4, v / 4) for k, v in past]) for x, past in methods.steps]
    prefill, decode = methods.calibrated(methods.prompts), methods.calibrated(quiet)
    if not converts:
        decode.load_state_dict(prefill.state_dict())
    prefill, decode = fix.convert_pt2e(prefill), fix.convert_pt2e(decode)
    if converts:
        decode.load_state_dict(prefill.state_dict())
    _, cache = prefill(*methods.prompts[1])
    logits, longer = decode(methods.steps[1][0], cache)
    for written, read in zip(tree_leaves(cache), tree_leaves(longer), strict=True):
        assert torch.equal(read[:, :LENGTH], written)
    assert snr(methods.net(*methods.steps[1])[0], logits) > 22


def test_qualcomms_cat_gives_the_cache_a_scale_that_prefill_lacks_and_the_load_says_so():
    methods = Methods("qualcomm-8a8w")
    prefill = fix.convert_pt2e(methods.calibrated(methods.prompts))
    decode = fix.convert_pt2e(methods.calibrated(methods.steps))
    with pytest.warns(fix.AnnotationWarning, match="not-in-state"):
        decode.load_state_dict(prefill.state_dict())
    assert snr(methods.net(*methods.steps[1])[0], decode(*methods.steps[1])[0]) > 22


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u"])
def test_prefill_takes_the_state_of_decode_too(name):
    methods = Methods(name)
    decode = fix.convert_pt2e(methods.calibrated(methods.steps))
    prefill = fix.convert_pt2e(methods.calibrated(methods.prompts))
    prefill.load_state_dict(decode.state_dict())
    assert snr(methods.net(*methods.prompts[1])[0], prefill(*methods.prompts[1])[0]) > 15
