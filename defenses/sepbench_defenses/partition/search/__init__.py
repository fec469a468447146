"""Label-aware certificates and witnesses, from one computation. This project's own extension of the paper."""

from sepbench_defenses.partition.search.searcher import Searcher

__all__ = ["Searcher"]
