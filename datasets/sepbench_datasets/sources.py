"""Finds a dataset's published files, or downloads them. No file is used unless its checksum matches."""

import gzip
import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path

import sepbench
from sepbench import InputError


@dataclass(frozen=True)
class File:
    """`checksum` is `algorithm:digest`. `unpacked` is that of the gunzipped bytes, to know a recompressed copy."""

    name: str
    checksum: str
    unpacked: str | None = None

    def is_in(self, folder: Path) -> bool:
        path = folder / self.name
        if not path.is_file():
            return False
        for checksum, opener in ((self.checksum, open), (self.unpacked, gzip.open)):
            if checksum is not None:
                algorithm, digest = checksum.split(":")
                try:
                    with opener(path, "rb") as file:
                        if hashlib.file_digest(file, algorithm).hexdigest() == digest:
                            return True
                except (gzip.BadGzipFile, EOFError, zlib.error):
                    return False
        return False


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
            place = Path(folder).expanduser()
            self._require(place)
        elif self.installed and all(file.is_in(self.installed) for file in self.files):
            place = self.installed
        else:
            place = sepbench.cache_folder() / self.name
            for file in self.files:
                if not file.is_in(place):
                    self._download(file, place)
        return [place / file.name for file in self.files]

    def _require(self, folder: Path) -> None:
        for file in self.files:
            if not file.is_in(folder):
                fault = "does not match its checksum" if (folder / file.name).exists() else "is missing"
                raise InputError(f"{folder / file.name} {fault}. The folder needs {self._names} from {self.url}")

    def _download(self, file: File, folder: Path) -> None:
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
        File(IDX_NAMES[0], "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        File(IDX_NAMES[1], "md5:d53e105ee54ea40749a09fcbcd1e9432"),
        File(IDX_NAMES[2], "md5:9fb629c4189551a2d022fa330f9573f3"),
        File(IDX_NAMES[3], "md5:ec29112dd5afa0611ce80d1b7f02629c"),
    ),
)
CIFAR10 = Source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    (File("cifar-10-binary.tar.gz", "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),),
)
SOURCES = {source.name: source for source in (FASHION_MNIST, MNIST, CIFAR10)}
