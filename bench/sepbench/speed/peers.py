"""The same work done by sepbench and by the usual way. Both sides may use every core."""

import os
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sepbench.api.defenses import benchmark
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.geometry import distance
from sepbench.contracts.protocols import Certifier, Measured, Partitioned
from sepbench.contracts.randomness import generator_for, global_seed
from sepbench.keeping.built import build
from sepbench.plugins.building import load_task
from sepbench.separation.estimate import estimate_separation
from sepbench.speed.measure import Comparison, timed


def certification(points: int = 500, dataset: str = "fashion-mnist") -> Iterator[Comparison]:
    """Our times include drawing the noise. The peer gets batches of 1,000, which suit it better than its default."""
    try:
        from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
    except ImportError:
        raise NotApplicable('the peer is missing: in the checkout, pip install ".[peers]".') from None
    sigma = eps = 0.5
    n, alpha = 10_000, 0.001
    plain = build(dataset, model=f"mlp:noise={sigma}")
    task, base, test = plain.task, plain.setting.base, plain.task.test[:points]
    peer = PyTorchRandomizedSmoothing(
        base.source,
        torch.nn.CrossEntropyLoss(),
        (task.dimension,),
        task.classes,
        sample_size=100,
        scale=sigma,
        alpha=alpha,
        device_type="cpu",
    )

    def ours(radii: str) -> Tensor:
        built = build(task, f"gaussian:sigma={sigma},n={n},alpha={alpha},radii={radii}", model=base, eps=eps)
        assert isinstance(built.classifier, Certifier)
        certificate = built.classifier.certify(test.x, test.y, built.setting.threat)
        assert certificate is not None
        return certificate.radius

    with global_seed(0):
        peer_s, (labels, radii) = timed(lambda: peer.certify(test.x.numpy(), n=n, batch_size=1000))
    theirs = torch.from_numpy(np.where(labels == test.y.numpy(), radii, 0.0))
    name = "adversarial-robustness-toolbox"
    ours_s, staged = timed(lambda: ours("staged"), 3)
    a, b = (float((radius >= eps).double().mean()) for radius in (staged, theirs))
    work = f"certified accuracy of gaussian, {len(test)} points"
    yield Comparison(work, name, ours_s, peer_s, 100, f"{a:.1%} against {b:.1%}", abs(a - b) <= 0.01 + 1e-9)
    ours_s, full = timed(lambda: ours("full"))
    a, b = float(full.mean()), float(theirs.mean())
    work = f"full certified radii, {len(test)} points"
    yield Comparison(work, name, ours_s, peer_s, 8, f"mean radius {a:.3f} against {b:.3f}", abs(a - b) <= 0.02 * b)


def separation(
    dataset: str = "fashion-mnist:classes=0+6,split=train,per_class=5000", eps: float = 2.5
) -> Iterator[Comparison]:
    """The peer is the method of Bhagoji, Cullina and Mittal 2019."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    task = load_task(dataset)
    rows = task.rows or task.test

    def peer() -> float:
        apart = cdist(rows.x[rows.y == 0].numpy(), rows.x[rows.y == 1].numpy()) > 2 * eps
        return float((~apart[linear_sum_assignment(apart)]).sum() / len(rows))

    ours_s, a = timed(lambda: estimate_separation(rows.x, rows.y, eps).lower, 3)
    peer_s, b = timed(peer)
    work = f"Ŝ(2ε), {len(rows):,} points"
    yield Comparison(work, "cdist and linear_sum_assignment", ours_s, peer_s, 10, f"{a:.4f} against {b:.4f}", a == b)


def adversary(points: int = 500, peer_points: int = 12) -> Iterator[Comparison]:
    """Seconds a point. Ours is the whole job: fitting, timing, certifying, auditing and attacking."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    from foolbox.attacks.hop_skip_jump import HopSkipJumpAttack
    from foolbox.models.pytorch import PyTorchModel

    defense, eps = "ball-carving:scheme=A,diameter=5", 0.25
    built = build("digits", defense, eps=eps)
    task, base = built.task, built.setting.base
    ours_s, rows = timed(lambda: benchmark(task, defense, model=base, eps=eps, points=points), 2)
    (arrays,) = rows.attrs["details"].arrays.values()
    attacked = np.flatnonzero(arrays["clean"] == arrays["y"])

    class OneHot(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return torch.nn.functional.one_hot(built.classifier(x) % (task.classes + 1), task.classes + 1).float()

    model = PyTorchModel(OneHot().eval(), bounds=(0, 1), device="cpu")

    def peer(row: int) -> bool:
        point = task.test[row : row + 1]
        found = HopSkipJumpAttack()(model, point.x, point.y, epsilons=None)[0]
        return bool(distance(found, point.x, 2) <= eps and built.classifier(found) != point.y)

    sample = attacked[:peer_points].tolist()
    with global_seed(0):
        peer_s, theirs = timed(lambda: {row for row in sample if peer(row)})
    ours = {row for row in sample if arrays["upper"][row] <= eps}
    proven = {row for row in sample if arrays["radius"][row] >= eps}
    yield Comparison(
        f"strong adversary on ball-carving, a point (of {len(attacked)}; the peer, of {len(sample)})",
        "Foolbox HopSkipJump",
        ours_s / len(attacked),
        peer_s / len(sample),
        100,
        f"of those {len(sample)}, breaks {len(ours)} against {len(theirs)}",
        theirs <= ours and ours.isdisjoint(proven),
    )


def warm_cube(batch: int = 2000) -> Iterator[Comparison]:
    built = build("gaussians", "cube:scheme=B", model="mlp", eps=0.1)
    x = built.task.test.x[:batch]
    cold = built.classifier(x)
    ours_s, warm = timed(lambda: built.classifier(x), 200)
    with torch.no_grad():
        peer_s, _ = timed(lambda: built.setting.base.source(x), 200)
    same = torch.equal(cold, warm)
    agreement = "same labels as cold" if same else "other labels than cold"
    yield Comparison(f"warm cube query, batch of {len(x):,}", "the base MLP", ours_s, peer_s, 1, agreement, same)


def lookup(unlabeled: int = 600_000, diameter: float = 0.00029, queries: int = 5000) -> Iterator[Comparison]:
    """Two circles in 16 dimensions. Both sides search the same net."""
    task = load_task(f"circles:d=16,unlabeled={unlabeled},train=400")
    x = task.unlabeled[torch.randperm(unlabeled, generator=generator_for("queries"))[:queries]]

    def search(method: str) -> tuple[float, Tensor, float]:
        cells = build(task, f"ball-carving:scheme=B,diameter={diameter},lookup={method}", model="linear").classifier
        assert isinstance(cells, Partitioned) and isinstance(cells, Measured)
        return *timed(lambda: cells.cells(x), 3), cells.statistics(x[:1])["cells"]

    (ours_s, ours, centres), (peer_s, theirs, _) = search("auto"), search("scan")
    same = torch.equal(ours, theirs)
    work = f"cell lookup, {centres:,.0f} centres, {len(x):,} queries"
    yield Comparison(work, "the linear scan", ours_s, peer_s, 10, "same cells" if same else "other cells", same)
