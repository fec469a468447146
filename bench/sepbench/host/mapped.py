"""Large arrays that live in files, so that processes share them and memory holds only the rows in use.

The system reads a page in when it is touched. `release` gives the pages back, and their contents stay in the file.
Scratch files have no name, so they vanish with the last process that holds them, even if it is killed.
"""

import ctypes
import math
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

LARGE = 2**23
"""Bytes. A smaller array is not worth a file, and a block of rows is about this size."""
_LEAST_PAUSE_S = 0.01
_PAUSE_PER_COST = 20


class Mapping(mmap.mmap):
    """A whole file in memory. What is written to a `private` one stays in this process."""

    address: int
    private: bool
    file: IO[bytes] | None

    def array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)

    def seekable(self) -> bool:
        return True

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < len(self)

    def release(self) -> None:
        # Without madvise, the system takes the pages back when it needs them.
        if hasattr(mmap, "MADV_DONTNEED") and not (self.private and self._may_be_written()):
            self.madvise(mmap.MADV_DONTNEED)

    def _may_be_written(self) -> bool:
        """A private page that was written to is no longer the file's, and releasing it would undo the write."""
        with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
            pages.seek(self.address // mmap.PAGESIZE * 8)
            # From the top, a page's bits say: present, swapped, the file's.
            state = np.frombuffer(pages.read(math.ceil(len(self) / mmap.PAGESIZE) * 8), np.uint64) >> np.uint64(61)
            return bool(((state != 0) & (state % 2 == 0)).any())
        return True


_live: "weakref.WeakSet[Mapping]" = weakref.WeakSet()
_next_release = 0.0


def mapped_zeros(shape: Sequence[int], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """A CPU tensor of zeros, float32 by default, that lives in a temporary file if it is large.

    Workers share it and its slices. Fill it, and go through it, by `blocks`: an operation on the whole brings the
    whole into memory.
    """
    import torch

    dtype = dtype or torch.float32
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE:
        return torch.zeros(tuple(shape), dtype=dtype)
    return torch.from_numpy(map_file(scratch_file(size), private=False).array()).view(dtype).view(*shape)


def blocks(rows: "torch.Tensor | NDArray[Any]") -> Iterator[slice]:
    """Slices that cover the first axis of `rows`, a few megabytes each. Mapped pages are released after each."""
    step = max(1, LARGE * len(rows) // max(1, rows.nbytes))
    address = rows.ctypes.data if isinstance(rows, np.ndarray) else rows.data_ptr()
    for start in range(0, len(rows), step):
        yield slice(start, min(start + step, len(rows)))
        if step < len(rows):
            for mapping in list(_live):
                if not mapping.private or mapping.holds(address):
                    mapping.release()
            release_when_due()


def release() -> None:
    """Give back the resident pages of every mapped array, and the heap that work on them has freed. No value changes.

    glibc otherwise keeps the holes that each chunk's large arrays leave between its small results.
    """
    _release_mappings()
    if _live and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _release_mappings() -> None:
    for mapping in list(_live):
        mapping.release()


def release_when_due() -> None:
    """Release the mapped arrays, seldom enough that this and the reading back take a few percent of the time."""
    global _next_release
    if _live and (start := time.perf_counter()) >= _next_release:
        spent = time.thread_time()
        _release_mappings()
        _next_release = start + max(_LEAST_PAUSE_S, _PAUSE_PER_COST * (time.thread_time() - spent))


def scratch_file(size: int = 0) -> IO[bytes]:
    """A temporary file of `size` zeros."""
    file = tempfile.TemporaryFile(prefix="sepbench-", buffering=0)  # noqa: SIM115
    file.truncate(size)
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)  # A full disk is an error now, and a crash later.
    return file


def map_file(file: IO[bytes], *, private: bool, stays: bool = False) -> Mapping:
    """Map `file`, which is not empty. One that `stays` is never released.

    A mapping that is not private keeps its file, to be passed to other processes.
    """
    mapping = Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
    mapping.address, mapping.private, mapping.file = mapping.array().ctypes.data, private, None if private else file
    if not stays:
        _live.add(mapping)
    return mapping


def locate(address: int) -> tuple[IO[bytes], int] | None:
    """The scratch file that holds what is at `address` in memory, and the offset in it."""
    for mapping in list(_live):
        if mapping.file is not None and mapping.holds(address):
            return mapping.file, address - mapping.address
    return None
