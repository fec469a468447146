"""What whole commands cost, and how that grows with the job."""

import tempfile
from collections.abc import Iterator

from sepbench.speed.measure import Cost, command_cost, run_cost


def start_up() -> Iterator[Cost]:
    yield command_cost("sepbench --help", "--help")
    with tempfile.TemporaryDirectory() as out:
        yield command_cost("the quick suite", "run", "quick", "--out", out)
        yield command_cost("the quick suite, repeated", "run", "quick", "--out", out)


def large_separation() -> Iterator[Cost]:
    work = "Ŝ(2ε) on the 60,000 Fashion-MNIST training images, ε = 1.5"
    yield command_cost(work, "separation", "fashion-mnist:split=train", "--eps", "1.5")


def growth() -> Iterator[Cost]:
    """Three defenses in one process, on Gaussians in eight dimensions."""
    defenses = ("ball-carving:diameter=3", "cube:scheme=B,diameter=1", "gaussian:sigma=0.25")
    for points, unlabeled in ((500, 20_000), (5000, 20_000), (500, 200_000)):
        yield run_cost(
            f"three defenses, {points:,} test points, {unlabeled:,} unlabeled",
            *("--dataset", f"gaussians:d=8,n={points},unlabeled={unlabeled}", "--points", str(points)),
            *(word for defense in defenses for word in ("--defense", defense)),
            *("--eps", "0.05", "--eps", "0.1", "--jobs", "1"),
        )
