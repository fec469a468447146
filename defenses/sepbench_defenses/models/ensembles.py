"""Ensembles of trees. Nothing is stored: each is fitted again, from the same seed, when it is needed."""

from typing import Any

import sepbench
from sepbench import Count, Positive
from sepbench_defenses.models.training import needs_training_data


@sepbench.model("forest", check=needs_training_data)
def forest(training: sepbench.Training, *, trees: Count = 50, depth: Count = 6) -> Any:
    """A random forest (Breiman 2001), by scikit-learn."""
    from sklearn.ensemble import RandomForestClassifier

    return RandomForestClassifier(trees, max_depth=depth, random_state=_seed(training))


@sepbench.model("boosted", check=needs_training_data)
def boosted(training: sepbench.Training, *, rounds: Count = 50, depth: Count = 3, rate: Positive = 0.2) -> Any:
    """Gradient-boosted trees (Friedman 2001), by scikit-learn's histogram method."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    # The library's least leaf, of 20 rows, would leave a small table with no split at all.
    leaf = max(1, min(20, len(training.train) // (5 * training.classes)))
    return HistGradientBoostingClassifier(
        learning_rate=rate,
        max_iter=rounds,
        max_depth=depth,
        max_leaf_nodes=None,
        min_samples_leaf=leaf,
        early_stopping=False,
        random_state=_seed(training),
    )


def _seed(training: sepbench.Training) -> int:
    return sepbench.draw_seed(training.generator) % 2**32
