"""Hugging Face's image classifiers, each behind its own image processor."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.adapters.original import Original, Translation
from sepbench.adapters.probe import Probe, refusing
from sepbench.adapters.readers.extras import extra
from sepbench.adapters.readings import LAYOUTS, Reading

GREY, STEP = 64, 128
"""A line of GREY + STEP on GREY leaves room for a bicubic filter's overshoot on both sides."""


@dataclass(frozen=True)
class Pretrained:
    """The two parts of a pipeline."""

    model: Any
    image_processor: Any

    @staticmethod
    def names(by_number: Mapping[Any, object]) -> tuple[str, ...]:
        """From a configuration's `id2label`, unless those are the library's placeholders."""
        names = tuple(str(by_number[place]) for place in sorted(by_number, key=int))
        return () if names[:1] == ("LABEL_0",) else names


def is_pipeline(model: object) -> bool:
    return type(model).__name__ == "ImageClassificationPipeline"


def read_pretrained(place: str | Path, probe: Probe) -> Pretrained:
    """By its name on the hub, with `@revision` if wanted, or from a folder. None of its own code is run."""
    transformers = extra("transformers", "'sepbench[huggingface]'")
    transformers.utils.logging.disable_progress_bar()
    name, _, revision = (str(place.absolute()), "", "") if isinstance(place, Path) else place.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    with refusing(f"{probe.who} cannot be loaded as a Hugging Face image classifier."):
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, **options
        )
        if missing := sorted(loading["missing_keys"]):
            raise probe.refusal(f"is not a trained classifier: it has no weights for {missing[:3]}.")
    with refusing(f"{probe.who} has no image processor that can be loaded."):
        return Pretrained(network.float(), transformers.AutoImageProcessor.from_pretrained(name, **options))


def of_pretrained(network: Any, processor: Any, probe: Probe) -> Original:
    sides = [side for side in probe.shape if side > 1] if len(probe.shape) == 3 else list(probe.shape)
    if len(sides) == 3 and 3 in (sides[0], sides[2]):
        channels, sides = 3, sides[1:] if sides[0] == 3 else sides[:2]
    elif len(sides) == 2:
        channels = 1
    else:
        raise probe.refusal(f"classifies grey or RGB images, and an input here has the shape {probe.shape}.")
    if probe.framing == "default":
        raise probe.refusal(
            f"prepares photographs in its own way, and the folder has already cropped them to {sides[0]}×{sides[1]}. "
            f"Leave that to its processor, as in photos:processor={network.name_or_path or 'NAME'}."
        )
    process = _Processor(processor, (channels, *sides), getattr(network.config, "num_channels", 3))
    with refusing(f"{probe.who} has an image processor that fails on images of shape {process.shape}."):
        linear = _Linear(process, framed=probe.framing == "processor").to(probe.rows.x.device)
    translation = Translation(nn.Sequential(linear, _Logits(network)), approximate=not linear.exact)
    if probe.framing == "processor" and list(linear.black.shape[1:]) != sides:
        raise probe.refusal(f"has another processor than the folder's, which made images of {sides[0]}×{sides[1]}.")
    return Original(
        translation.module if probe.framing == "processor" else _Pipeline(process, linear, _Logits(network)),
        dtype=torch.float32,
        translations=(translation,),
        classes=Pretrained.names(network.config.id2label),
        reading=Reading(scaled=False, pixels=255, layout=LAYOUTS[0]),
    )


@dataclass(frozen=True)
class _Processor:
    """From 8-bit images (n, *shape) to the network's input. As in a pipeline, grey becomes RGB unless it takes grey."""

    processor: Any
    shape: tuple[int, ...]
    channels: int

    def __call__(self, images: Tensor) -> Tensor:
        from PIL import Image

        arrays = images.byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
        pictures = [Image.fromarray(np.ascontiguousarray(each)) for each in arrays]
        pictures = [picture.convert("L" if self.channels == 1 else "RGB") for picture in pictures]
        pixels: Tensor = self.processor(pictures, return_tensors="pt")["pixel_values"]
        return pixels.float().to(images.device)


class _Linear(nn.Module):
    """The processor as an affine map, measured on the processor itself so that it needs no recipe.

    Resizing and cropping act on rows and on columns apart, so channel c of the result is
    black[c] + rows · (Σ mix[c, k]·image[k]) · columnsᵀ. It is `exact` if they only pick pixels, with no rounding.
    Images that it has already `framed` are only normalised.
    """

    black: Tensor
    mix: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, process: _Processor, *, framed: bool) -> None:
        super().__init__()
        self.shape = process.shape
        channels, height, width = process.shape
        black = process(torch.zeros(1, *process.shape))[0]
        middle = black.shape[1] // 2, black.shape[2] // 2
        lit = process(255 * torch.eye(channels)[:, :, None, None].expand(-1, *process.shape)) - black
        mix = lit[:, :, middle[0], middle[1]].T / 255
        grey = process(torch.full((1, *process.shape), GREY))[0, 0]

        def weights(side: int, axis: int) -> Tensor:
            """(side of the result, side): how each line of the image spreads along `axis`."""
            lines = (GREY + STEP * torch.eye(side)).unsqueeze(2 - axis)[:, None].expand(-1, *process.shape)
            spread = [(process(part)[:, 0] - grey).select(2 - axis, middle[1 - axis]) for part in lines.split(32)]
            return (torch.cat(spread) / mix[0].sum()).round().T / STEP

        rows, columns = (torch.eye(height), torch.eye(width)) if framed else (weights(height, 0), weights(width, 1))
        self.exact = all(((each == 0) | (each == 1)).all() for each in (rows, columns))
        for name, value in (("black", black), ("mix", mix), ("rows", rows), ("columns", columns)):
            self.register_buffer(name, value)
        self.same = [torch.equal(each, torch.eye(len(each))) for each in (rows, columns)]

    def forward(self, x: Tensor) -> Tensor:
        return self.change(x) + self.black

    def change(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), *self.shape)
        x = x if self.same[0] else (x.transpose(2, 3) @ self.rows.T).transpose(2, 3)
        x = x if self.same[1] else x @ self.columns.T
        return nn.functional.conv2d(x, self.mix[:, :, None, None])


class _Logits(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.dtype = network, next(network.parameters()).dtype

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.network(pixels.to(self.dtype)).logits
        return logits


@dataclass(frozen=True)
class _Pipeline:
    """The network behind its processor, on images with pixels from 0 to 255.

    A processor takes 8-bit images, so an image is rounded as saving it would. Where the processor only picks and
    normalises pixels, what the rounding took is added again: the answer is then the network's on the real image.
    """

    process: _Processor
    linear: _Linear
    network: _Logits

    def __call__(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), *self.process.shape)
        levels = x.round().clamp(0, 255)
        pixels = self.process(levels)
        logits: Tensor = self.network(pixels + self.linear.change(x - levels) if self.linear.exact else pixels)
        return logits
