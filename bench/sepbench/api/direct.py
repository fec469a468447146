"""Answers for each row: an adversarial example, a certificate, or a bracket on its radius.

They come from the same harness as a row of `evaluate`, without the floor, the timing and the audit.
"""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sepbench.api.classifiers import subject
from sepbench.api.entrants import Stages, base_of, bound, stages, working
from sepbench.contracts.declarations import refuse_eps_by_feature
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import Rejection, Threat, parse_norm
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Split
from sepbench.plugins.registry import Registry

if TYPE_CHECKING:
    from pandas import DataFrame

    from sepbench.scoring.findings import Findings
    from sepbench.scoring.strong import Course


@torch.inference_mode(False)
@torch.enable_grad()
def adversarial_examples(
    model: Any,
    x: Any,
    y: Any,
    *,
    eps: float | str,
    norm: float | str = 2,
    highest_loss: bool = False,
    attacks: Stages = None,
    verifiers: Stages = None,
    **options: Any,
) -> tuple[Any, Any]:
    """`moved`, like `x` in type, shape and units, and `found`, a bool for each row.

    Where `found`, the row of `moved` is within `eps` of that of `x`, and the model gets it wrong. Elsewhere it is the
    row of `x`; or with `highest_loss`, the input of highest cross-entropy that was met within `eps`.
    By default, a model with gradients is only attacked. Any other is searched by the verifiers too.
    The other arguments are those of `evaluate`.
    """
    from sepbench.scoring.examples import examples, for_target
    from sepbench.scoring.strong import Course

    with working("adversarial examples"):
        case = _Case(model, x, y, eps, norm, **options)
        if verifiers is None and case.contestant.setting.base.logits is not None:
            verifiers = "none"
        points = for_target(case.contestant, case.task.test)
        findings = case.face(attacks, verifiers, Course(audit=False), points)
        moved, found = examples(case.contestant, points, findings, climb=highest_loss)
    return case.rows_like(x, moved), _each_row(x, found)


@torch.inference_mode(False)
@torch.enable_grad()
def certify(
    model: Any,
    x: Any,
    y: Any,
    *,
    eps: float | str,
    norm: float | str = 2,
    attacks: Stages = None,
    verifiers: Stages = None,
    **options: Any,
) -> Any:
    """A bool for each row: whether the model is proved to answer `y` at every allowed input within `eps` of it.

    Attacks spare the verifiers the rows that can be broken. The other arguments are those of `evaluate`.
    """
    from sepbench.scoring.strong import Course

    with working("certify"):
        case = _Case(model, x, y, eps, norm, **options)
        findings = case.face(attacks, verifiers, Course(audit=False, proofs_only=True), case.task.test)
    return _each_row(
        x, findings.arrays["certified"][0] if case.proves(findings) else torch.zeros(len(x), dtype=torch.bool)
    )


@torch.inference_mode(False)
@torch.enable_grad()
def radii(
    model: Any,
    x: Any,
    y: Any,
    *,
    norm: float | str = 2,
    attacks: Stages = None,
    verifiers: Stages = None,
    **options: Any,
) -> "DataFrame":
    """For each row, `lower`, a radius within which the model is proved right, and `upper`, the distance to an error.

    Both are 0 where the row is misclassified, and `upper` is infinite where no error was found. The widest brackets
    are narrowed first. The other arguments are those of `evaluate`.
    """
    import pandas as pd

    from sepbench.scoring.strong import Course

    with working("radii"):
        case = _Case(model, x, y, None, norm, **options)
        findings = case.face(attacks, verifiers, Course(audit=False, at_grid=False, narrow=True), case.task.test)
    upper = findings.arrays["upper"]
    ends = {"lower": findings.arrays["radius"] if case.proves(findings) else torch.zeros_like(upper), "upper": upper}
    return pd.DataFrame({name: end.cpu().numpy() for name, end in ends.items()}, x.index if _is_pandas(x) else None)


class _Case:
    """A caller's model, examined, on their rows and under their threat model."""

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any,
        eps: float | str | None,
        norm: float | str,
        *,
        seed: int = 0,
        rejection: Rejection = "error",
        **options: Any,
    ) -> None:
        from sepbench.running.plan import check_eps
        from sepbench.scoring.contestant import Contestant
        from sepbench.scoring.grid import natural_grid

        threat = None if eps is None else Threat.of(norm, eps, rejection=rejection)
        self.registry = Registry()
        self.task, defense, model = subject(model, x, y, **options)
        if threat and len(threat.eps) > 1:
            refuse_eps_by_feature(eps, self.task)
            raise InputError("eps: give one value. `radii` answers for every ε at once.")
        threat = threat or Threat.of(norm, natural_grid(self.task, parse_norm(norm)), rejection=rejection)
        check_eps(self.task, threat, len(self.task.test))
        base, guard = base_of(self.registry, model, self.task), bound(self.registry, "defense", defense)
        self.contestant = Contestant.of(self.task, base, guard, threat, seed)
        with global_seed(seed_of("harness", seed)):
            self.contestant.watch_memory(self.task.test)
            self.contestant.examine(self.task.test)

    def face(self, attacks: Stages, verifiers: Stages, course: "Course", points: Split) -> "Findings":
        """Raises `FalseCertificate`. Whatever else would flag a row is a warning."""
        from sepbench.results.flags import AGAINST_PROOF, MEANINGS
        from sepbench.scoring.harness import face

        who, named = self.contestant, stages(self.registry, "attack", attacks)
        if any(each.plugin.oblivious for each in named) or (named[1:] and any(a.plugin.standalone for a in named)):
            raise InputError("attacks: give one adversary, or attacks that can share a row, and no oblivious one.")
        with global_seed(seed_of("harness", who.seed)):
            findings = face(who, named, stages(self.registry, "verifier", verifiers), points, course)
        who.flags |= findings.flags
        for flag in sorted(who.flags & {*AGAINST_PROOF, "translation-disagrees"}):
            warnings.warn(f"{flag}: {MEANINGS[flag]}", stacklevel=5)
        return findings

    def proves(self, findings: "Findings") -> bool:
        """Whether there is a certificate, and it is of one fixed classifier. If not, a warning says why."""
        from sepbench.results.flags import AGAINST_PROOF

        if AGAINST_PROOF & self.contestant.flags - {"certificate-broken"}:
            return False
        if reasons := dict.fromkeys(each.reason.removeprefix("not applicable: ") for each in findings.provers):
            if findings.alpha is None:
                warnings.warn(f"nothing is certified: {'; '.join(filter(None, reasons))}", stacklevel=5)
            elif findings.claimed:
                warnings.warn("the certificate is only claimed, by code that is not sepbench's.", stacklevel=5)
        return findings.alpha is not None

    def rows_like(self, x: Any, moved: Tensor) -> Any:
        task = self.task
        rows = task.rows_of(moved, torch.arange(len(moved)))
        if task.schema.table:
            return rows.set_axis(x.index)
        rows = rows.reshape(np.shape(x))
        given = x.detach().cpu() if isinstance(x, Tensor) else np.asarray(x)
        whole = not given.is_floating_point() if isinstance(given, Tensor) else given.dtype.kind in "ui"
        whole = whole and len({*task.rules.whole, *(task.box.fixed if task.box else ())}) == task.dimension
        if isinstance(x, Tensor):
            return torch.from_numpy(rows).to(x.device, x.dtype if whole else None)
        rows = rows.astype(given.dtype) if whole else rows
        return type(x)(rows, x.index, name=x.name) if _is_pandas(x) else rows


def _each_row(x: Any, answers: Tensor) -> Any:
    """As a tensor, a Series or an array, whichever goes with `x`."""
    if isinstance(x, Tensor):
        return answers.to(x.device)
    if not _is_pandas(x):
        return answers.cpu().numpy()
    import pandas as pd

    return pd.Series(answers.cpu().numpy(), x.index)


def _is_pandas(x: Any) -> bool:
    return hasattr(x, "iloc")
