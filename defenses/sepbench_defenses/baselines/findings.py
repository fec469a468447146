"""The names under which `undefended` knows the search."""

from sepbench_defenses.bracket import Bracket as Findings
from sepbench_defenses.bracket import Searched as Searcher
from sepbench_defenses.bracket import room_around

__all__ = ["Findings", "Searcher", "room_around"]
