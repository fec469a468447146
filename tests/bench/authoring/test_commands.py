import io
import re
import shlex
from pathlib import Path

import pytest
from rich.console import Console

import sepbench
from sepbench.authoring.commands import check_command, list_command
from sepbench.authoring.scaffold import new_plugin
from sepbench.plugins.declaring import KINDS

FAULTY = Path(__file__).with_name("faulty_plugins.py")


def output(command, *arguments):
    console = Console(file=io.StringIO(), width=100)
    return command(*arguments, console), console.file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_plugin_passes_its_checks_and_gets_a_row(tmp_path, kind):
    path = new_plugin(kind, "My-idea", tmp_path)
    assert path == tmp_path / "My-idea.py"
    code, text = output(check_command, str(path), [])
    assert (code, text.splitlines()[0]) == (0, f"{kind} My-idea"), text

    advice = shlex.split(re.search("sepbench run .*", path.read_text()).group())
    assert advice[advice.index(f"--{kind}") + 1] == "My-idea"
    specs = {"dataset": "iris", "defense": "undefended", "model": "linear", "attack": "pgd"} | {kind: "My-idea"}
    specs |= {"attacks": [specs.pop("attack")], "verifiers": [specs.pop("verifier", "auto")]}
    row = sepbench.benchmark(**specs, eps=0.3, points=40, registry=sepbench.Registry([path])).iloc[0]
    assert row.risk < row.adv_risk


@pytest.mark.parametrize("name", ["class", "torch", "range"])
def test_a_name_that_python_uses_still_works(tmp_path, name):
    assert output(check_command, str(new_plugin("attack", name, tmp_path)), [])[0] == 0


@pytest.mark.parametrize("name", ["", "a b", "../up", "a:b", 'a"', "1st", "a.py", "a\n", "x" * 300])
def test_a_bad_name_writes_nothing(tmp_path, name):
    with pytest.raises(sepbench.InputError, match="use a letter"):
        new_plugin("defense", name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_new_refuses_an_unknown_kind_and_never_overwrites(tmp_path):
    with pytest.raises(sepbench.InputError, match="Did you mean 'defense'"):
        new_plugin("defence", "mine", tmp_path)
    (tmp_path / "mine.py").write_text("my work")
    with pytest.raises(sepbench.InputError, match="exists already"):
        new_plugin("defense", "mine", tmp_path)
    assert (tmp_path / "mine.py").read_text() == "my work"


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [("label-range", 1, "failed  label-range: it returned [7]"), ("needs-plane", 2, "skipped builds: it needs two")],
)
def test_check_exits_with_the_reason(fault, code, line):
    returned, text = output(check_command, f"faulty-defense:fault={fault}", [FAULTY])
    assert (returned, line in text) == (code, True), text


def test_list_shows_parameters_origins_suites_and_broken_files(tmp_path):
    (tmp_path / "broken.py").write_text("raise RuntimeError('[/oops]')")
    (tmp_path / "mine.py").write_text(
        "import sepbench\n"
        "@sepbench.defense('[b]mine')\n"
        "def mine(setting, *, rate: sepbench.Probability | sepbench.Auto = 'auto', sizes: tuple[int, ...]):\n"
        "    'Keeps [red]this[/] as it is.'\n"
    )
    text = " ".join(output(list_command, [tmp_path / "mine.py", tmp_path / "broken.py"])[1].split())
    assert "[b]mine mine.py Keeps [red]this[/] as it is. rate=auto float > 0, < 1 | auto" in text
    assert "sizes (required) int, several joined by +" in text
    assert "broken.py: RuntimeError: [/oops]" in text
    assert re.search("defenses .* undefended .* attacks .* datasets .* models .* suites .*quick ", text)
