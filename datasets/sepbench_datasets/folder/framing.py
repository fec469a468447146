"""Brings images of any size, mode and orientation to one shape, as torchvision's Resize and CenterCrop do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sepbench import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_SIZE, IMAGENET_RESIZE = 224, 256
SMALL = 300
"""Images of one size with no longer side than this were made for a network, and are used as they are."""


@dataclass(frozen=True)
class Framing:
    """`shape` is (channels, height, width). An image of another size has its shorter side scaled to `resize`."""

    shape: tuple[int, int, int]
    resize: int | None
    resample: str
    """The name of one of Pillow's filters."""

    @classmethod
    def fitting(
        cls, files: list[Path], resample: str, size: int | None, resize: int | None, channels: int | None
    ) -> "Framing":
        """Chooses what is None. Grey images stay grey unless they are as large as networks for photographs take."""
        sizes, colours = map(set, zip(*map(_header, files), strict=True))
        (width, height), *others = sizes
        if size or resize or others or max(width, height) > SMALL:
            side = size or min(IMAGENET_SIZE, resize or IMAGENET_SIZE)
            width = height = side
            if resize is None and sizes != {(side, side)}:
                resize = IMAGENET_RESIZE if side == IMAGENET_SIZE else side
            if resize and resize < side:
                raise InputError(f"resize={resize} is less than size={side}, which is cut from the resized image.")
        channels = channels or (3 if any(colours) or height >= IMAGENET_SIZE else 1)
        return cls((channels, height, width), resize, resample)

    @property
    def note(self) -> str:
        channels, height, width = self.shape
        scaled = f"scaled to a shorter side of {self.resize} ({self.resample}) and cropped to"
        how = scaled if self.resize else "used as they are,"
        return f"Images are {how} {height}×{width}, in {'RGB' if channels == 3 else 'grey'}, with pixels in [0, 1]."

    def read(self, file: Path) -> NDArray[np.uint8]:
        """The pixels, in `shape`."""
        from PIL import Image

        channels, height, width = self.shape
        image = upright(file, channels)
        if self.resize:
            across, down = (side * self.resize // min(image.size) for side in image.size)
            left, top = round((across - width) / 2), round((down - height) / 2)
            image = image.resize((across, down), Image.Resampling[self.resample.upper()])
            image = image.crop((left, top, left + width, top + height))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def upright(file: Path, channels: int) -> "Image":
    """In 8-bit grey or RGB, and turned as the camera meant it. Transparency is dropped."""
    from PIL import Image, ImageOps

    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, of unknown range")
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB" if channels == 3 else "L")


def _header(file: Path) -> tuple[tuple[int, int], bool]:
    """The upright (width, height), and whether the image has colour."""
    from PIL import ExifTags, Image, ImageOps

    with _opened(file) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            # Whether the size is already the upright one depends on the format and on Pillow's version.
            ImageOps.exif_transpose(image, in_place=True)
        return image.size, Image.getmodebase(image.mode) != "L"


@contextmanager
def _opened(file: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        # Given a name, Pillow maps a plain TIFF into memory, with its sides swapped if it is to be turned.
        with file.open("rb") as stream, Image.open(stream) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = Path(*file.parts[-2:])
        raise InputError(f"{name} cannot be read as an image ({str(error)[:200]}). Mend it or remove it.") from None
