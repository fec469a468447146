"""Hugging Face's image classifiers on pixels, with their resizing and normalisation inside."""

from typing import Any

import torch
from torch import Tensor, nn

from sepbench.adapters.modules import copied
from sepbench.adapters.probe import Probe, refusing
from sepbench.adapters.readers.extras import extra

_FILTERS = {0: "nearest-exact", 2: "bilinear"}
"""By Pillow's numbers. The others are bicubic or close to it."""


class ImageClassifier(nn.Module):
    """From images (n, 1 or 3, h, w), with pixels from 0 to `white`, to logits.

    An image of the size that the network takes is given as it is. Any other is first resized and cropped as `settings`,
    those of the model's image processor, say.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, network: nn.Module, settings: dict[str, Any], white: float) -> None:
        super().__init__()
        self.network, self.config = network, network.config
        channels = getattr(self.config, "num_channels", 3)
        normalises = settings.get("do_normalize", "image_mean" in settings)
        mean, spread = (
            torch.tensor(settings[key] if normalises else neutral, dtype=torch.float64).expand(channels)
            for key, neutral in (("image_mean", 0.0), ("image_std", 1.0))
        )
        factor = 255 / white * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
        mean = mean + bool(settings.get("rescale_offset"))
        spread = spread * spread if settings.get("include_top") else spread  # EfficientNet divides twice.
        self.register_buffer("mean", (mean / factor).float().view(-1, 1, 1))
        self.register_buffer("spread", (spread / factor).float().view(-1, 1, 1))
        self.flips = bool(settings.get("do_flip_channel_order"))
        self.filter = _FILTERS.get(int(settings.get("resample", 2)), "bicubic")
        self.resized, self.cropped = _sizes(settings)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (1, len(self.mean)):
            raise ValueError(f"it takes images of shape ({len(self.mean)}, height, width)")
        x = (self._sized(x) - self.mean) / self.spread
        logits: Tensor = self.network(pixel_values=x.flip(1) if self.flips else x).logits
        return logits

    def _sized(self, x: Tensor) -> Tensor:
        sides = tuple(x.shape[2:])
        if sides == (self.cropped or self.resized) or not self.resized:
            return x
        goal = self.resized
        size = tuple(int(side * goal / min(sides)) for side in sides) if isinstance(goal, int) else goal
        if size != sides:
            x = nn.functional.interpolate(x, size, mode=self.filter, antialias=self.filter != "nearest-exact")
        for axis, side in enumerate(self.cropped or (), 2):
            x = x.narrow(axis, (x.shape[axis] - side) // 2, side)
        return x


def read_pretrained(name: str, probe: Probe) -> ImageClassifier:
    """By its name on the hub, with `@revision` if wanted, or from a folder. None of its own code is run."""
    transformers = extra("transformers", "'sepbench[huggingface]'")
    transformers.utils.logging.disable_progress_bar()
    name, _, revision = (name, "", "") if name.startswith("/") else name.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    with refusing(f"{probe.who} cannot be loaded as a Hugging Face image classifier."):
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, **options
        )
        if missing := sorted(loading["missing_keys"]):
            raise probe.refusal(f"is not a trained classifier: it has no weights for {missing[:3]}.")
    with refusing(f"{probe.who} does not say how its images are prepared. Save its image processor beside it."):
        settings = _settings(transformers, name, options)
    return ImageClassifier(network.float(), settings, _white(probe))


def is_pipeline(model: object) -> bool:
    return type(model).__name__ == "ImageClassificationPipeline"


def of_pipeline(pipeline: Any, probe: Probe) -> ImageClassifier:
    return ImageClassifier(copied(pipeline.model), pipeline.image_processor.to_dict(), _white(probe))


def _settings(transformers: Any, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The saved settings over the defaults of their processor's class, which may need torchvision to be made."""
    try:
        return dict(transformers.AutoImageProcessor.from_pretrained(name, **options).to_dict())
    except ImportError:
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name, revision=options["revision"])
        return dict(saved)


def _sizes(settings: dict[str, Any]) -> tuple[int | tuple[int, int] | None, tuple[int, int] | None]:
    """What an image is resized to, as a shorter side or as both, and what it is then cropped to."""

    def sides(size: Any) -> Any:
        if isinstance(size, dict):
            return size.get("shortest_edge") or (size["height"], size["width"])
        return tuple(size) if isinstance(size, list) else size

    size = sides(settings.get("size")) if settings.get("do_resize", True) else None
    crop = sides(settings.get("crop_size")) if settings.get("do_center_crop") else None
    if isinstance(size, int) and (share := settings.get("crop_pct")):
        return (int(size / share), (size, size)) if size < 384 else ((size, size), None)
    if isinstance(settings.get("size"), int) and size and not crop:
        size = (size, size)
    return size, (crop, crop) if isinstance(crop, int) else crop


def _white(probe: Probe) -> float:
    low, high = (float(end) for end in torch.aminmax(probe.schema.unscale(probe.rows.x)))
    if low < -1e-3 or high > 255.1:
        raise probe.refusal(
            f"normalises images itself, so pixels must lie in [0, 1] or [0, 255]. These span [{low:.3g}, {high:.3g}]."
        )
    return 255.0 if high > 1.001 else 1.0
