import os
from pathlib import Path

import pytest

import sepbench
from support.command import start

TYPED = """
from __future__ import annotations
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
import sepbench
if TYPE_CHECKING:
    from nowhere import Unknown

@dataclass
class Helper:
    x: int

@sepbench.defense("typed")
def typed(setting: Unknown, *, a: int, b=0.5, c: bool = False, d: tuple[int, ...] = (), e: float | None = 1,
          f: Literal[1, 2] = 1):
    return setting.base
"""


def plugin(folder, text, name="mine.py"):
    (folder / name).write_text(text)
    return folder / name


def test_parameters_are_read_by_their_annotations(tmp_path):
    registry = sepbench.Registry([plugin(tmp_path, TYPED)])
    bound = registry.bind("defense", "typed:a=3,b=2,c=true,d=4+5,e=none,f=2")
    assert bound.values == {"a": 3, "b": 2.0, "c": True, "d": (4, 5), "e": None, "f": 2}
    assert bound.params == "a=3,b=2,c=true,d=4+5,e=none,f=2"
    for spec, complaint in [("typed", "needs the parameter 'a'"), ("typed:a=1.5", "a=1.5"), ("typed:a=1,a=2", "twice")]:
        with pytest.raises(sepbench.InputError, match=complaint):
            registry.bind("defense", spec)


def test_a_file_does_not_leak_into_other_registries(tmp_path):
    sepbench.Registry([plugin(tmp_path, TYPED)])
    with pytest.raises(sepbench.InputError, match="unknown"):
        sepbench.Registry().get("defense", "typed")


def test_a_duplicate_name_is_an_error_that_names_both(tmp_path):
    with pytest.raises(sepbench.InputError, match=r"duplicate.*sepbench_defenses and mine.py"):
        sepbench.Registry([plugin(tmp_path, TYPED.replace('"typed"', '"undefended"'))])


@pytest.mark.parametrize(
    "text",
    ["def (", "import nowhere", "raise SystemExit", "import sepbench\nsepbench.defense('x')(lambda s, step=1: s)"],
)
def test_a_broken_file_costs_only_itself(tmp_path, text):
    registry = sepbench.Registry([plugin(tmp_path, text, "broken.py"), plugin(tmp_path, TYPED)])
    assert list(registry.broken) == ["broken.py"]
    assert registry.get("defense", "typed").name == "typed"
    with pytest.raises(sepbench.InputError, match=r"broken\.py failed to load"):
        registry.get("defense", "x")


def test_entry_points_load_and_a_broken_one_costs_only_itself(tmp_path):
    plugin(tmp_path, TYPED, "outsider.py")
    plugin(tmp_path, "raise RuntimeError('no luck')", "unlucky.py")
    info = tmp_path / "outsider-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outsider\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sepbench]\na = unlucky\nb = outsider\n")
    process = start("list", env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"})
    listing = "".join(process.communicate())
    assert process.returncode == 0
    assert all(word in listing for word in ("typed", "undefended", "no luck"))


def test_every_public_name_resolves():
    assert all(getattr(sepbench, name) is not None for name in sepbench.__all__)
    modules = {path.stem for path in Path(sepbench.__file__).parent.iterdir()}
    assert not modules & set(sepbench.__all__), "importing a submodule would shadow the public name"


def test_a_file_may_declare_a_wrapper_of_a_built_in(tmp_path):
    lines = [
        "import functools, sepbench",
        "from sepbench_defenses.baselines.undefended import undefended",
        "sepbench.defense('wrapper')(functools.wraps(undefended)(lambda setting: undefended(setting)))",
    ]
    (tmp_path / "wrapper.py").write_text("\n".join(lines))
    registry = sepbench.Registry([tmp_path / "wrapper.py"])
    assert registry.origin(registry.get("defense", "wrapper")) == "wrapper.py"
