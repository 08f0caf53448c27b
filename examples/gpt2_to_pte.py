"""Take DistilGPT2 with its cache to a static int8 .pte, and generate text with that.

    python examples/gpt2_to_pte.py [gpt2.pte]

It needs ExecuTorch 1.6 or later, and downloads the model from the Hugging Face Hub.
"""

import sys
from pathlib import Path

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from torchao_pt2e_fix import calibrate, convert_pt2e, equalize, prepare_pt2e

NAME = "distilbert/distilgpt2"
LENGTH = 32  # of the cache, in tokens
SEEN = [
    "The train to the coast leaves at nine, and it stops twice before it reaches the harbour.",
    "In 1998, two students wrote a program that could sort a million names in a second.",
]
PROMPT = "Once upon a time, there was a"


def with_cache(model: transformers.PreTrainedModel) -> torch.nn.Module:
    """Wrap the model, so that a call takes one token and its position, and keeps a cache."""
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": LENGTH},
    )
    return transformers.TorchExportableModuleWithStaticCache(model).eval()


def step(token: int, position: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.tensor([[token]]), "cache_position": torch.tensor([position])}


def to_pte(model: torch.nn.Module, steps: list[dict[str, torch.Tensor]]) -> bytes:
    exported = torch.export.export(with_cache(model), (), steps[0], strict=True).module()
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    prepared = prepare_pt2e(equalize(exported), xnnpack.XNNPACKQuantizer().set_global(config))
    converted = convert_pt2e(calibrate(prepared, steps))
    program = torch.export.export(converted, (), steps[0])
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return lowered.to_executorch().buffer


def generate(path: Path, prompt: list[int]) -> list[int]:
    """Feed the prompt, and then the likeliest next token, until the cache is full."""
    loaded = Runtime.get().load_program(path)
    method = loaded.load_method("forward")
    tokens = list(prompt)
    for position in range(LENGTH - 1):
        (logits,) = method.execute(list(step(tokens[position], position).values()))
        if position == len(tokens) - 1:
            tokens.append(int(logits.argmax()))
    return tokens


def main(path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    steps = []
    for text in SEEN:
        steps += [step(token, at) for at, token in enumerate(tokenizer(text).input_ids)]
    path.write_bytes(to_pte(model, steps))

    prompt = tokenizer(PROMPT).input_ids
    tokens = torch.tensor(generate(path, prompt))
    print(f"{path}: {path.stat().st_size / 1e6:.0f} MB")
    print(tokenizer.decode(tokens))

    # Noise would write tokens that the float model finds unlikely.
    logits = model(tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
    is_likely = (logits.topk(3).indices == tokens[len(prompt) :, None]).any(1)
    print(f"{is_likely.float().mean():.0%} of its tokens are among the float model's first three.")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1] if sys.argv[1:] else "gpt2.pte"))
