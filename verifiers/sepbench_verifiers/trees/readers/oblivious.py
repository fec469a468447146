"""CatBoost's trees. By default they are *oblivious*: all the nodes of one level make the same split.

CatBoost hashes categories, and splits on statistics of them. Those are not recomputed here: the leaf that CatBoost
itself finds for a row shows the side of each split. A statistic may also depend on the sides of some splits on numbers.
It is then a column for each pattern of those sides, and is read below them in the tree.
"""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.estimators.pipeline import numbers, refuse, single, taken, written
from sepbench_verifiers.trees.readers.forms import Reading, Tree, paired

LOSSES = ("Logloss", "CrossEntropy", "MultiClass")
Border: TypeAlias = tuple[int, float]
"""A split on numbers: which of them, and the greatest value on its left."""


def catboost(model: Any) -> Reading:
    loss = str(model.get_all_params()["loss_function"])
    refuse(loss.partition(":")[0] not in LOSSES, f"CatBoost's {loss} is not supported")
    refuse(
        model.get_text_feature_indices() or model.get_embedding_feature_indices(), "CatBoost reads text or embeddings"
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json")
        stored = json.loads(path.read_text(encoding="utf-8"))
    reader = _Reader(model, stored)
    trees = [reader.oblivious(*each) for each in enumerate(stored.get("oblivious_trees", []))]
    trees += map(reader.nested, stored.get("trees", []))
    share = 0.5 if loss.startswith("MultiClass") else model.get_probability_threshold()
    refuse(not 1e-6 < share < 1 - 1e-6, "CatBoost's threshold is too near to 0 or 1")

    def scores(rows: Any) -> Floats:
        return paired(model.predict(rows, prediction_type="RawFormulaVal") - math.log(share / (1 - share)))

    origin = np.pad(reader.floats, (0, len(reader.asked)), constant_values=-1)
    return Reading(trees, scores, single, reader.encoded, origin, boosted=True)


class _Reader:
    """The trees read the numbers, and then a column of 0 or 1 for each question that was `asked` about categories."""

    def __init__(self, model: Any, stored: Mapping[str, Any]) -> None:
        features = stored["features_info"]
        floats, ctrs = features.get("float_features", []), features.get("ctrs", [])
        self.model, self.scale = model, stored["scale_and_bias"][0]
        self.floats = np.array([each["flat_feature_index"] for each in floats], dtype=np.int64)
        self.missing_left = np.array([each["nan_value_treatment"] != "AsTrue" for each in floats] + [True])
        self.categorical = np.array(model.get_cat_feature_indices(), dtype=np.int64)
        # Splits are numbered through the numbers' borders, the one-hot values and the statistics' borders.
        self.depends: list[list[Border]] = [[] for each in floats for _ in each["borders"] or []]
        self.depends += [[] for each in features.get("categorical_features", []) for _ in each.get("values", [])]
        self.depends += [
            [_border(part) for part in ctr["elements"] if "border" in part] for ctr in ctrs for _ in ctr["borders"]
        ]
        self.first: dict[int, int] = {}
        """For each split on categories, the first of its columns."""
        self.asked: list[tuple[int, int, int]] = []
        """For each such column, the probe that answers it, and the tree and the level at which."""
        self.probes = np.zeros((2, 0, len(floats)))
        """Ranges of the numbers, above the first and up to the second. Questions share one where they can."""
        self.answers: dict[str, Floats] = {}

    def oblivious(self, number: int, tree: Mapping[str, Any]) -> Tree:
        splits = tree["splits"] or []
        own = {at: _border(each) for at, each in enumerate(splits) if each["split_type"] == "FloatFeature"}
        others = {at: each["split_index"] for at, each in enumerate(splits) if at not in own}
        borders = list(
            dict.fromkeys([*own.values(), *(each for index in others.values() for each in self.depends[index])])
        )
        depth, levels = len(borders) + len(others), []
        # In order of level, a node's place spells the sides taken on the way to it.
        sides = np.arange(2**depth)[:, None] >> np.arange(depth)[::-1] & 1
        for level, (column, border) in enumerate(borders):
            levels.append(np.tile([column, border], (2**level, 1)))
        for level, (at, index) in enumerate(others.items(), len(borders)):
            pattern = sides[:: 2 ** (depth - level), [borders.index(each) for each in self.depends[index]]]
            columns = self._columns(index, number, at) + pattern @ 2 ** np.arange(pattern.shape[1])
            levels.append(np.stack([columns, np.full(2**level, 0.5)], 1))
        column, threshold = np.concatenate([*levels, np.zeros((2**depth, 2))]).T
        level_of = [
            borders.index(own[at]) if at in own else len(borders) + [*others].index(at) for at in range(len(splits))
        ]
        leaves = np.reshape(tree["leaf_values"], (2 ** len(splits), -1))[
            sides[:, level_of] @ 2 ** np.arange(len(splits))
        ]
        nodes = np.arange(len(column))
        left = np.where(nodes < 2**depth - 1, 2 * nodes + 1, -1)
        return self._tree(column, threshold, left, np.pad(leaves, ((2**depth - 1, 0), (0, 0))))

    def nested(self, root: Mapping[str, Any]) -> Tree:
        nodes, left = [root], []
        for node in nodes:
            left.append(len(nodes) if "split" in node else -1)
            if "split" in node:
                refuse(
                    node["split"]["split_type"] != "FloatFeature",
                    "CatBoost's trees have categories, and are not symmetric",
                )
                nodes += [node["left"], node["right"]]
        column, threshold = np.array([_border(node["split"]) if "split" in node else (0, 0) for node in nodes]).T
        value = np.stack(np.broadcast_arrays(*(node.get("value", 0.0) for node in nodes)))
        return self._tree(column, threshold, np.array(left), value)

    def encoded(self, rows: Any) -> Floats:
        if not self.asked:
            return numbers(rows, self.floats)
        keys = [repr(cells) for cells in np.asarray(rows, dtype=object)[:, self.categorical].tolist()]
        self.answers = {key: self.answers[key] for key in keys if key in self.answers}
        for row, key in enumerate(keys):
            if key not in self.answers:
                self.answers[key] = self._answers(taken(rows, np.full(self.probes.shape[1], row)))
        return np.hstack([numbers(rows, self.floats), np.stack([self.answers[key] for key in keys])])

    def _answers(self, rows: Any) -> Floats:
        values = np.zeros(rows.shape)
        values[:, self.floats] = self.probes[1].clip(max=np.finfo(np.float32).max)
        leaves = self.model.calc_leaf_indexes(written(rows, np.isin(np.arange(rows.shape[1]), self.floats), values))
        probe, tree, level = np.array(self.asked).T
        return np.asarray(leaves[probe, tree] >> level & 1, dtype=np.float64)

    def _columns(self, index: int, tree: int, level: int) -> int:
        if index not in self.first:
            self.first[index] = len(self.floats) + len(self.asked)
            borders = self.depends[index]
            self.asked += [(self._probe(borders, pattern), tree, level) for pattern in range(2 ** len(borders))]
        return self.first[index]

    def _probe(self, borders: list[Border], pattern: int) -> int:
        """A probe on the sides of `borders` that the bits of `pattern` name. Any, if there is no such input."""
        low, high = ends = np.tile([[-math.inf], [math.inf]], len(self.floats))
        for bit, (column, border) in enumerate(borders):
            if pattern >> bit & 1:
                low[column] = max(low[column], border)
            else:
                high[column] = min(high[column], border)
        if (low >= high).any():
            return 0
        lows, highs = np.maximum(self.probes[0], low), np.minimum(self.probes[1], high)
        for probe in (lows < highs).all(1).nonzero()[0][:1].tolist():
            self.probes[:, probe] = lows[probe], highs[probe]
            return int(probe)
        self.probes = np.concatenate([self.probes, ends[:, None]], 1)
        return int(self.probes.shape[1] - 1)

    def _tree(self, column: Floats, threshold: Floats, left: Ints, value: Floats) -> Tree:
        columns = column.astype(np.int64)
        missing_left = self.missing_left[columns.clip(max=len(self.floats))]
        return Tree(columns, threshold, left, left + 1, self.scale * paired(value), missing_left)


def _border(split: Mapping[str, Any]) -> Border:
    return split["float_feature_index"], float(np.float32(split["border"]))
