"""Leaves the scaling and cropping of images to a Hugging Face model's own processor."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sepbench import InputError
from sepbench_datasets.folder.framing import upright

if TYPE_CHECKING:
    from PIL.Image import Image


class Processing:
    """As a `Framing`. The processor runs whole, and its normalisation, measured on plain colours, is then undone."""

    def __init__(self, name: str, channels: int, first: Path) -> None:
        from PIL import Image

        try:
            transformers = import_module("transformers")
        except ImportError:
            raise InputError(
                "processor: it needs transformers. Install it: pip install 'sepbench[huggingface]'"
            ) from None
        place, _, revision = (name, "", "") if Path(name).expanduser().is_dir() else name.partition("@")
        self._name, self._channels, image = name, channels, upright(first, channels)
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                str(Path(place).expanduser()), revision=revision or "main", trust_remote_code=False
            )
            colours = (255 * np.eye(channels + 1, channels, -1, dtype=int)).tolist()
            black, *lit = (self._process(Image.new(image.mode, image.size, tuple(each))) for each in colours)
        except Exception as error:
            raise InputError(f"processor: {name} cannot prepare images. {str(error)[:200]}") from None
        _, height, width = black.shape
        self.shape, self._black = (channels, height, width), black
        self._unmix = np.linalg.pinv(np.stack([(each - black)[:, height // 2, width // 2] for each in lit], 1) / 255)

    @property
    def note(self) -> str:
        _, height, width = self.shape
        return f"Images are brought to {height}×{width} by the processor of {self._name}, with pixels in [0, 1]."

    def read(self, file: Path) -> NDArray[np.uint8]:
        values = self._process(upright(file, self._channels))
        if values.shape != self._black.shape:
            raise InputError(f"processor: it gives images of several shapes, such as {file.name}. Give size= instead.")
        return np.tensordot(self._unmix, values - self._black, 1).round().clip(0, 255).astype(np.uint8)

    def _process(self, image: "Image") -> NDArray[np.float64]:
        return np.asarray(self._processor([image], return_tensors="pt")["pixel_values"][0], np.float64)
