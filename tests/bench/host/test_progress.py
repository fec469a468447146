import sys

import pytest

from sepbench.host import progress


@pytest.fixture
def a_job_of(monkeypatch):
    def run(seconds):
        now = 0
        monkeypatch.setattr(progress, "time", type("Clock", (), {"perf_counter": lambda: now}))
        with progress.shown("mine"):
            for now in range(seconds):
                progress.report("apgd", now, seconds)

    return run


def test_a_short_job_is_quiet(a_job_of, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    a_job_of(3)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_line_now_and_then(a_job_of, capsys):
    a_job_of(45)
    assert capsys.readouterr().err == "mine: apgd 10/45, 10 s\nmine: apgd 30/45, 30 s\n"


def test_a_notebook_gets_one_line_that_is_wiped_at_the_end(a_job_of, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    a_job_of(5)
    shown = [text.strip() for text in capsys.readouterr().err.split("\r")]
    assert shown == ["", "mine: apgd 3/5, 3 s", "mine: apgd 4/5, 4 s", "", ""]
