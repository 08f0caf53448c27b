"""English text for language models: the reference manual that ships with Python."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
import transformers

from harness.models.small import Net

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
TOKENS = 64
_TOPICS = ("execmodel", "objects", "exceptions", "naming", "import", "assignment", "calls", "class")


def _with_linears(model: torch.nn.Module) -> torch.nn.Module:
    """GPT-2 spells its linear layers as addmm, which the quantizers do not take."""
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            linear = torch.nn.Linear(module.nx, module.nf)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model


def language_model(name: str, as_loaded: bool = False, **settings: str) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings)
    return (model if as_loaded else _with_linears(model)).eval()


def logits_of(name: str, as_loaded: bool = False) -> torch.nn.Module:
    model = language_model(name, as_loaded)
    return Net(lambda m, x: m.lm(x, use_cache=False).logits, lm=model).eval()


def passages(name: str, count: int) -> list[torch.Tensor]:
    """Batches of one passage of `TOKENS` tokens, in a seeded order."""
    text = " ".join(word for topic in _TOPICS for word in topics[topic].split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return list(rows[order[:count]])
