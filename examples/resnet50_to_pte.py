"""Take pretrained microsoft/resnet-50 through XNNPACK to a .pte file, and run it.

python examples/resnet50_to_pte.py [--compare] [IMAGE ...]

The weights come from the Hugging Face Hub. With no images it uses crops of the photograph that
matplotlib ships, which show that the flow works but are too few to calibrate for real use.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from torchao.quantization.pt2e import quantize_pt2e as stock
from torchao.quantization.utils import compute_error
from transformers import AutoModelForImageClassification

import torchao_pt2e_fix


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.net(pixels).logits


def to_tensor(image: Image.Image) -> torch.Tensor:
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    array = (np.array(ImageOps.fit(image, (224, 224))) / 255 - mean) / std
    return torch.tensor(array).float().permute(2, 0, 1)[None].contiguous()


def load_images(paths: list[Path]) -> list[torch.Tensor]:
    images = [Image.open(path).convert("RGB") for path in paths]
    if not images:
        photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
        images = [ImageOps.crop(photo, border) for border in (0, 30, 60, 90)]
    return list(map(to_tensor, images))


def quantize_and_run(flow: Any, images: list[torch.Tensor], path: Path) -> Any:
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    exported = torch.export.export(Classifier().eval(), (images[0],)).module()
    prepared = flow.prepare_pt2e(exported, xnnpack.XNNPACKQuantizer().set_global(config))
    for image in images:
        prepared(image)
    program = torch.export.export(flow.convert_pt2e(prepared), (images[0],))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    forward = Runtime.get().load_program(path).load_method("forward")
    return forward.execute([images[0]])[0].clone()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images", nargs="*", type=Path, help="to calibrate; the first is classified"
    )
    parser.add_argument("--output", type=Path, default=Path("resnet50.pte"))
    parser.add_argument("--compare", action="store_true", help="also go through stock")
    args = parser.parse_args()
    images, model = load_images(args.images), Classifier().eval()
    expected = model(images[0])
    result = quantize_and_run(torchao_pt2e_fix, images, args.output)
    labels = [model.net.config.id2label[int(logits.argmax())] for logits in (expected, result)]
    print(f"Wrote {args.output}, {args.output.stat().st_size / 1e6:.1f} MB")
    print(f"Float says {labels[0]!r}, and the .pte says {labels[1]!r}")
    print(f"Signal to noise of the logits: {compute_error(expected, result):.1f} dB")
    if args.compare:
        path = args.output.with_stem(f"{args.output.stem}_stock")
        gap = (quantize_and_run(stock, images, path) - result).abs().max()
        same = path.read_bytes() == args.output.read_bytes()
        print(f"Largest difference from stock's logits: {gap:g}. Identical files: {same}")


if __name__ == "__main__":
    main()
