import sys
import time

import psutil
import pytest
import torch

from sepbench.host import mapped, quiet

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back in their own time")


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (7, 3), (3, 2**22), (5001, 1000)])
def test_blocks_cover_each_row_once(shape):
    x = mapped.mapped_zeros(shape)
    for rows in mapped.blocks(x):
        x[rows] += 1
    assert x.shape == shape and (x == 1).all()


@linux_only
def test_memory_holds_a_block_and_the_file_keeps_the_rest():
    x, before, peak = mapped.mapped_zeros((1000, 25_000)), resident(), 0
    for rows in mapped.blocks(x):
        x[rows] = torch.arange(rows.start, rows.stop)[:, None]
        peak = max(peak, resident() - before)
    assert peak < x.nbytes / 4
    assert torch.equal(x.amin(1), torch.arange(1000.0)) and resident() - before > x.nbytes / 2
    deadline = time.monotonic() + 30
    while resident() - before > x.nbytes / 4:
        assert time.monotonic() < deadline
        quiet.checkpoint()


@linux_only
def test_a_private_mapping_is_released_until_it_is_written_to():
    file = mapped.scratch_file(2**26)
    mine, others = (mapped.map_file(file, private=True).array() for _ in range(2))
    before = resident()
    assert not mine.any()
    mapped.release()
    assert resident() - before < 2**24
    mine[12345] = 1
    mapped.release()
    assert (mine[12345], others[12345]) == (1, 0)
