"""Take a sentence encoder from its tokenizer's own output to a small XNNPACK .pte, and run that.

    python examples/minilm_to_pte.py [minilm.pte]

It needs ExecuTorch 1.6 or later, and downloads the model from the Hugging Face Hub.
"""

import sys
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (It has the kernel of the int8 embedding.)
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from transformers import AutoModel, AutoTokenizer

from torchao_pt2e_fix import calibrate, convert_pt2e, prepare_pt2e

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SEEN = ["The train to the coast leaves at nine.", "Stir the sauce until it thickens."]
UNSEEN = [
    "A fox crossed the frozen river at dusk.",
    "How do I reset my password?",
    "The orchestra tuned while the hall filled up.",
    "Interest rates were left unchanged.",
]


class Encoder(torch.nn.Module):
    """One vector a sentence: the mean over its tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.body = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.body(input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        return (tokens * weights).sum(1) / weights.sum(1)


def main(path: Path) -> None:
    tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), Encoder().eval()

    def encode(text: str) -> tuple[torch.Tensor, torch.Tensor]:
        encoded = tokenizer(text, padding="max_length", max_length=32, return_tensors="pt")
        return encoded.input_ids, encoded.attention_mask

    # A few huge channels spoil static int8 here, so the linears get their scales at run time.
    # XNNPACK's quantizer leaves the embedding table in float, and that is half of the model.
    dynamic = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = ComposableQuantizer(
        [EmbeddingQuantizer(), xnnpack.XNNPACKQuantizer().set_global(dynamic)]
    )
    example = encode(SEEN[0])
    prepared = prepare_pt2e(torch.export.export(encoder, example).module(), quantizer)
    converted = convert_pt2e(calibrate(prepared, map(encode, SEEN)))

    program = torch.export.export(converted, example)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    # This fuses the table's dequantize op with the look-up, which would else expand all of it.
    config = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True)
    path.write_bytes(lowered.to_executorch(config).buffer)

    loaded = Runtime.get().load_program(path)
    method = loaded.load_method("forward")
    cosines = [
        float(torch.cosine_similarity(method.execute(inputs)[0], encoder(*inputs)))
        for inputs in map(encode, UNSEEN)
    ]
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
    print(f"Cosine to float on unseen sentences: {min(cosines):.4f} at worst")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1] if sys.argv[1:] else "minilm.pte"))
