"""`--min-certified` and `--min-robust`: the accuracies that every row of a run must reach."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sepbench.contracts.errors import InputError
from sepbench.results import flags
from sepbench.results.rows import Row
from sepbench.results.tables import Tables
from sepbench.suites.suite import Suite

MISSED = 3
"""The exit status."""


@dataclass(frozen=True)
class Gate:
    """Shares of the test points; None where nothing is asked."""

    certified: float | None = None
    robust: float | None = None

    @classmethod
    def of(cls, certified: str | None, robust: str | None) -> "Gate":
        return cls(_share("min-certified", certified), _share("min-robust", robust))

    def __bool__(self) -> bool:
        return self != Gate()

    def refuse_unmeasured(self, suite: Suite) -> None:
        for experiment in suite.experiments:
            if self and not experiment.eps:
                raise InputError("eps: --min-certified and --min-robust hold at the ε that you name. Give --eps.")
            if self.certified is not None and not experiment.verifiers:
                raise InputError("min-certified: with --verifier none, nothing is certified.")
            if self.robust is not None and not experiment.attacks:
                raise InputError(
                    "min-robust: with --attack none, the robust accuracy is untested. Use --min-certified."
                )

    def misses(self, tables: Tables) -> Iterator[str]:
        """A line for each row that falls short, and for each job that has no row."""
        if not self:
            return
        for job in tables.skipped.to_dict("records"):
            yield f"{job['dataset']} / {job['model']} / {job['label']}: no result ({job['outcome']})"
        for row in tables.results.to_dict("records"):
            where = f"{row['dataset']} / {row['model']} / {row['label']}, ε = {row['eps']:g}, seed {row['seed']}"
            yield from (f"{where}: {fault}" for fault in self._faults({str(key): row[key] for key in row}))

    def _faults(self, row: Row) -> Iterator[str]:
        if void := sorted(flags.AGAINST_PROOF.intersection(row["flags"].split(";"))):
            yield f"its rates do not count, since it is flagged {void[0]}"
            return
        if self.robust is not None:
            doubts = [flag for flag in row["flags"].split(";") if flag and flag not in flags.HARMLESS]
            proved = 0 if row["claimed"] or math.isnan(row["adv_risk_certified"]) else 1 - row["adv_risk_certified"]
            if 1 - row["adv_risk"] < self.robust - 1e-12:
                yield f"robust accuracy {1 - row['adv_risk']:.2%} is below {self.robust:.2%}"
            elif doubts and proved < self.robust - 1e-12:
                yield f"its robust accuracy rests on attacks that are flagged {doubts[0]}"
        if not self.certified:
            return
        if math.isnan(row["adv_risk_certified"]):
            yield "nothing is certified" + (f" ({row['proof_note']})" if row["proof_note"] else "")
        elif row["claimed"]:
            yield "its certificate is only claimed"
        elif 1 - row["adv_risk_certified"] < self.certified - 1e-12:
            yield f"certified accuracy {1 - row['adv_risk_certified']:.2%} is below {self.certified:.2%}"


def _share(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise InputError(f"{flag}: expected a share such as 0.8 or 80%, got {text!r}.")
    return share
