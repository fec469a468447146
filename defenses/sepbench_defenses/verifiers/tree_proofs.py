"""An ensemble and the proofs about it as the checker reads them: over sepbench's features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from sepbench_defenses.verifiers.own_units import OwnUnits
from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.proofs.files import digest, packed, proof_file
from sepbench_verifiers.trees.ensemble import NONE, Ensemble
from sepbench_verifiers.trees.proof import Arrays


@dataclass(frozen=True, eq=False)
class StoredTrees:
    """A split goes right where its `feature` is above its `edge`. For each row (split, marker, side) of `forced`, it
    takes that side instead where the feature `marker` is set, as that of a category or of a missing value is.
    """

    ensemble: Ensemble
    labels: list[int]
    inputs: int
    feature: Ints
    edge: Floats
    forced: Ints

    @classmethod
    def of(cls, own: OwnUnits, ensemble: Ensemble) -> "StoredTrees":
        """What each marker does is found by setting it alone."""
        box, cutting = own.query.box, ensemble.feature != NONE
        markers = np.setdiff1d(np.array(box.fixed if box else (), dtype=np.int64), own.feature)
        probes = own.sample.repeat(1 + len(markers), 1)
        probes[:, markers] = torch.eye(1 + len(markers)).to(probes)[:, 1:]
        usual, *sides = map(ensemble.splits.right, ensemble.compared(own.fitted.prepared(own.rows_at(probes))))
        feature, edge = _in_features(own, ensemble.feature, ensemble.below)
        blanks, forced = {marker: blank for blank, marker in (box.missing if box else ())}, [np.zeros((0, 3), np.int64)]
        for marker, side in zip(markers.tolist(), sides, strict=True):
            split = np.where(cutting, feature == blanks.get(marker, NONE), side != usual).nonzero()[0]
            forced.append(np.stack([split, np.full_like(split, marker), side[split]], 1))
        edge = np.where(cutting, edge, np.where(usual, -np.inf, np.inf))
        return cls(ensemble, list(own.source.labels), probes.shape[1], feature.clip(0), edge, np.concatenate(forced))

    @cached_property
    def file(self) -> bytes:
        names, (split, marker, right) = (
            ("roots", "children", "split", "value", "offset", "rounding", "exact"),
            self.forced.T,
        )
        splits = {
            "feature": self.feature,
            "edge": self.edge,
            "forced_split": split,
            "forced_marker": marker,
            "forced_right": right > 0,
        }
        return packed(
            {"inputs": self.inputs, "labels": self.labels, **splits}
            | {name: getattr(self.ensemble, name) for name in names}
        )

    @cached_property
    def _digest(self) -> str:
        return digest(self.file)

    def proof(self, own: OwnUnits, point: int, sides: Bools, found: Arrays | None) -> bytes | None:
        """None unless these trees are the estimator's around the point, whose splits have these `sides`.

        They are not where its float32 features lie across a split from the user's own values, and cannot move back.
        """
        x, (split, marker, right) = own.query.x[point].double().cpu().numpy(), self.forced.T
        stored, on = x[self.feature] > self.edge, x[marker] != 0
        stored[split[on]] = right[on]
        low, high = (end[point].cpu().numpy() for end in own.query.moves.limits)
        loose = ((low < x) & (x < high))[self.feature] & (self.ensemble.feature != NONE)
        if found is None or ((stored != sides) & ~loose).any():
            return None
        for name in ("", "fact_"):
            found[f"{name}feature"], found[f"{name}edge"] = _in_features(
                own, found[f"{name}feature"], found[f"{name}edge"]
            )
        return proof_file(self._digest, "", [found])


def _in_features(own: OwnUnits, column: Ints, edge: Floats) -> tuple[Ints, Floats]:
    return np.where(column == NONE, NONE, own.feature[column]), (edge - own.shift[column]) / own.spread[column]
