"""Decodes the published image files. Their checksums have been checked, so their layout is trusted."""

import gzip
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Images:
    """8-bit `pixels` (n, channels, height, width) and `labels` (n,), in the file's order."""

    pixels: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def read_idx(paths: list[Path]) -> tuple[Images, Images]:
    """Training and test images, from the four IDX files of MNIST or Fashion-MNIST."""
    train_x, train_y, test_x, test_y = map(_idx_array, paths)
    return Images(train_x[:, None], train_y), Images(test_x[:, None], test_y)


def _idx_array(path: Path) -> NDArray[np.uint8]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    axes = data[3]
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(data, ">u4", axes, offset=4))


def read_cifar(paths: list[Path]) -> tuple[Images, Images]:
    """Training and test images, from CIFAR-10's binary archive. A record is a label, then 3 × 32 × 32 pixels."""
    batches = {}
    with tarfile.open(paths[0], "r|gz") as archive:
        for member in archive:
            if member.name.endswith(".bin") and (file := archive.extractfile(member)):
                batches[PurePosixPath(member.name).stem] = np.frombuffer(file.read(), np.uint8).reshape(-1, 3073)
    test = batches.pop("test_batch")
    train = np.concatenate([batches[name] for name in sorted(batches)])
    return _cifar_images(train), _cifar_images(test)


def _cifar_images(records: NDArray[np.uint8]) -> Images:
    return Images(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0])
