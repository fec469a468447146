"""No command replaces or deletes a file that it did not write."""

import os
import shutil
from pathlib import Path

import pytest

from sepbench import InputError
from sepbench.claims.page import HEADING, write_claims
from sepbench.cli.app import app
from sepbench.host.files import Output, clear_abandoned
from sepbench.reports.folders.signatures import linked_from
from sepbench.reports.run import write_run_report
from sepbench.reports.site import write_leaderboard
from sepbench.reports.text.pages import MARK
from sepbench.results.tables import load_tables
from support.report_tables import result, tables

ROOT = Path(__file__).parents[3]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_command_replaces_and_discards_its_own_files_until_they_are_edited(tmp_path):
    output, name = Output(tmp_path / "new", "run"), "deep/a b\né.txt"
    for data in (b"1", b"2", b"1"):
        path = output.write(name, data)
    with pytest.raises(InputError, match="not a file that `sepbench show` wrote"):
        Output(output.folder, "show").write(name, b"3")
    output.discard(name)
    assert not path.exists()
    path.write_bytes(b"mine")
    with pytest.raises(InputError, match="has been changed since"):
        Output(output.folder, "run", lambda _: True).write(name, b"3")
    output.discard(name)
    assert path.read_bytes() == b"mine"


def test_a_file_that_appears_during_a_write_is_kept(tmp_path):
    with pytest.raises(InputError), Output(tmp_path, "run").writing("a"):
        (tmp_path / "a").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "a": b"mine"}


@pytest.mark.parametrize("name", ["folder", "dangling", "file/below", "dangling/below"])
def test_folders_and_links_in_the_way_are_refused(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(InputError):
        Output(tmp_path, "run", lambda _: True).claim(name)


def test_only_old_unfinished_writes_of_ours_are_cleared(tmp_path):
    for name in (".a.0123abcd.partial", ".download.partial"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / ".b.0123abcd.partial").touch()
    clear_abandoned(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".b.0123abcd.partial", ".download.partial"]


COMMANDS = {
    "run": lambda out: app(["run", "--dataset", "iris", "--eps", "0.1", "--out", str(out)]),
    "claims": lambda out: write_claims(out, ["cut"], pytest.fail),
    "leaderboard": lambda out: write_leaderboard(tables([result("a", 1)]), out),
}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("run", name) for name in ("README.md", "results.csv", "points.csv")),
        *(("claims", name) for name in ("README.md", "cut.csv", "cut.png")),
        *(("leaderboard", name) for name in ("figures/data.l2.pdf", "plots/data.cost.png", "examples.csv", "plots")),
    ],
)
def test_commands_refuse_before_any_work(tmp_path, command, name):
    for each in (name, "records/patient.txt", ".lock"):
        (tmp_path / each).parent.mkdir(exist_ok=True)
        (tmp_path / each).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=name):
        COMMANDS[command](tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_released_runs_folder_is_used_again(tmp_path, stored):
    for copy in ("whole", "mixed"):
        shutil.copytree(ROOT / "tests/bench/stored" / stored, tmp_path / copy)
    found = load_tables([tmp_path / "whole"])
    write_run_report(found, tmp_path / "whole")
    (tmp_path / "mixed/results.csv").write_text("my,results\n")
    with pytest.raises(InputError, match=r"results\.csv"):
        write_run_report(found, tmp_path / "mixed")


def test_a_leaderboard_without_its_list_is_recognised_file_by_file(tmp_path):
    board = shutil.copytree(ROOT / "leaderboard", tmp_path / "board", ignore=shutil.ignore_patterns(".*"))
    claims = (board / "claims").rename(tmp_path / "claims")
    for folder, opening in ((board, MARK), (claims, HEADING)):
        assert all(map(linked_from(folder, opening), contents(folder)))
    shutil.copy(board / "figures/iris.l2.pdf", board / "figures/iris.l1.pdf")
    (board / "figures/iris.l2.svg").write_text("<svg/>")
    assert not any(linked_from(board, MARK)(board / "figures" / name) for name in ("iris.l1.pdf", "iris.l2.svg"))
