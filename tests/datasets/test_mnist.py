from pathlib import Path

import pytest

from sepbench import load_task

SHARED = Path(__file__).parents[3] / "shared" / "mnist"


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the MNIST files")
def test_mnist_has_its_published_counts():
    task = load_task(f"mnist:folder={SHARED}")
    assert (len(task.train), len(task.validation), task.test.y[:5].tolist()) == (55_000, 5000, [7, 2, 1, 0, 4])
    assert task.test.y.bincount().tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert task.labelled.x.mean().item() == pytest.approx(0.131, abs=1e-3)
