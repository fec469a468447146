import re
from pathlib import Path

from sepbench.claims.page import EXPERIMENTS

PAGE = Path(__file__).parents[3] / "docs" / "paper.md"


def test_the_map_names_real_tests_and_every_experiment():
    text = PAGE.read_text(encoding="utf-8")
    links = re.findall(r"[|;] \[([\w ]+)\]\((\.\./tests/[^)]+)\)", text)
    named = [(path, f"test_{words.replace(' ', '_')}") for words, path in links]
    assert len(named) > 20
    assert [name for path, name in named if f"def {name}(" not in (PAGE.parent / path).read_text("utf-8")] == []
    assert set(re.findall(r"sepbench/claims/(\w+)\.py", text)) == set(EXPERIMENTS)
