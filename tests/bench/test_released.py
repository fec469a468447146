"""A program written against a release keeps working. Never regenerate the stored interfaces."""

import json
from pathlib import Path

import pytest

from support.interface import interface

RELEASES = sorted((Path(__file__).parent / "stored").glob("interface-*.json"))
UNSHOWN = {"Built", "Division", "Division.shuffle", "Schema.encode", "Task.as_first_released", "Task.former", "project"}
"""Members, and forms of a call, that no release's manual showed."""


def still_callable(old, new):
    """Whether every call that fitted the old arguments fits the new ones."""
    bare = lambda argument: argument.strip("*=")  # noqa: E731
    by_place, now = [bare(each) for each in old if each[0] != "*"], {bare(each): each for each in new}
    in_place = [bare(each) for each in new if each[0] != "*"][: len(by_place)] == by_place
    required = {bare(each) for each in old if each[-1] != "="}
    return in_place and set(map(bare, old)) <= set(now) and all(now[n][-1] == "=" for n in now.keys() - required)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_argument_and_flag_is_still_there(release):
    old, new = json.loads(release.read_text()), interface()
    old = {name: [each for each in old[name] if each != "former="] for name in old.keys() - UNSHOWN}
    assert sorted(old.keys() - new.keys()) == []
    assert {name: (old[name], new[name]) for name in old if not still_callable(old[name], new[name])} == {}
