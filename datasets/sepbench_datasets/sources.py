"""Finds a dataset's published files, or downloads them. No file is used unless its checksum matches."""

import gzip
import hashlib
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sepbench
from sepbench import InputError


@dataclass(frozen=True)
class File:
    """`checksum` is `algorithm:digest`. `unpacked` is that of the gunzipped bytes."""

    name: str
    checksum: str
    unpacked: str | None = None

    def found_in(self, folder: Path) -> Path | None:
        """The file as published, compressed in another way, or unpacked."""
        path, bare = folder / self.name, folder / self.name.removesuffix(".gz")
        forms: list[tuple[Path, Any, str | None]] = [(path, open, self.checksum), (path, gzip.open, self.unpacked)]
        for place, opener, checksum in (*forms, (bare, open, self.unpacked)):
            if checksum is not None and place.is_file():
                algorithm, digest = checksum.split(":")
                with suppress(gzip.BadGzipFile, EOFError, zlib.error), opener(place, "rb") as file:
                    if hashlib.file_digest(file, algorithm).hexdigest() == digest:
                        return place
        return None


@dataclass(frozen=True)
class Source:
    """Files published under `url`. `package` is a Debian package that installs them in `installed`."""

    name: str
    url: str
    files: tuple[File, ...]
    package: str | None = None
    installed: Path | None = None

    def locate(self, folder: str | None) -> list[Path]:
        """The checked files: from `folder` alone if one is given, else installed, cached or downloaded."""
        if folder is not None:
            return [self._require(file, Path(folder).expanduser()) for file in self.files]
        installed = [path for file in self.files if self.installed and (path := file.found_in(self.installed))]
        if len(installed) == len(self.files):
            return installed
        cache = sepbench.cache_folder() / self.name
        return [file.found_in(cache) or self._download(file, cache) for file in self.files]

    def _require(self, file: File, folder: Path) -> Path:
        if path := file.found_in(folder):
            return path
        fault = "does not match its checksum" if (folder / file.name).exists() else "is missing"
        raise InputError(f"{folder / file.name} {fault}. The folder needs {self._names} from {self.url}")

    def _download(self, file: File, folder: Path) -> Path:
        import pooch

        try:
            # pooch writes to a temporary file, and moves it into place only if the checksum matches.
            pooch.retrieve(self.url + file.name, file.checksum, fname=file.name, path=folder)
        except (OSError, ValueError) as error:
            cause = "wrong checksum; nothing was kept" if type(error) is ValueError else type(error).__name__
            package = f", or install Debian's {self.package}" if self.package else ""
            raise InputError(
                f"could not download {file.name} ({cause}). Put {self._names} from {self.url} in {folder}, "
                f"or name their folder with {self.name}:folder=PATH{package}."
            ) from None
        return folder / file.name

    @property
    def _names(self) -> str:
        return ", ".join(file.name for file in self.files)


IDX_NAMES = tuple(f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))

FASHION_MNIST = Source(
    "fashion-mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        File(IDX_NAMES[0], "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d", "md5:f4a8712d7a061bf5bd6d2ca38dc4d50a"),
        File(IDX_NAMES[1], "md5:25c81989df183df01b3e8a0aad5dffbe", "md5:9018921c3c673c538a1fc5bad174d6f9"),
        File(IDX_NAMES[2], "md5:bef4ecab320f06d8554ea6380940ec79", "md5:8181f5470baa50b63fa0f6fddb340f0a"),
        File(IDX_NAMES[3], "md5:bb300cfdad3c16e7a12a480ee83cd310", "md5:15d484375f8d13e6eb1aabb0c3f46965"),
    ),
    package="dataset-fashion-mnist",
    installed=Path("/usr/share/datasets/fashion-mnist"),
)
MNIST = Source(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    (
        File(IDX_NAMES[0], "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873", "md5:6bbc9ace898e44ae57da46a324031adb"),
        File(IDX_NAMES[1], "md5:d53e105ee54ea40749a09fcbcd1e9432", "md5:a25bea736e30d166cdddb491f175f624"),
        File(IDX_NAMES[2], "md5:9fb629c4189551a2d022fa330f9573f3", "md5:2646ac647ad5339dbf082846283269ea"),
        File(IDX_NAMES[3], "md5:ec29112dd5afa0611ce80d1b7f02629c", "md5:27ae3e4e09519cfbb04c329615203637"),
    ),
)
CIFAR10 = Source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    (File("cifar-10-binary.tar.gz", "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),),
)
SOURCES = {source.name: source for source in (FASHION_MNIST, MNIST, CIFAR10)}
