import subprocess
import sys

import torch

from sepbench.host import quiet
from sepbench.running import turnstile
from support.line import score, sign


def test_base_evaluations_are_counted_cold_and_warm():
    def caching(setting):
        seen = set()

        def classify(x):
            for row in set(map(tuple, x.tolist())) - seen:
                seen.add(row)
                setting.base(torch.tensor([row] * 3))
            return sign(x)

        return classify

    row = score(caching, eps=0.1).iloc[0]
    assert (row.base_evals_cold, row.base_evals) == (3, 0)
    assert min(row.query_us, row.query_cold_us, row.query_single_us, row.query_single_cold_us) > 0


PEER = """
import pathlib, sys
from sepbench.host import quiet
from sepbench.running import turnstile
folder = pathlib.Path(sys.argv[1])
with turnstile.working(folder), (folder / "ticks").open("ab", buffering=0) as ticks:
    print("working", flush=True)
    while True:
        ticks.write(b".")
        sum(range(10_000))
        if sys.argv[2] == "polite":
            quiet.checkpoint()
"""


def beside_a_peer(folder, manner):
    """Whether this process got the cores, and how much the peer did meanwhile."""
    with subprocess.Popen([sys.executable, "-c", PEER, folder, manner], stdout=subprocess.PIPE) as peer:
        try:
            peer.stdout.readline()
            with turnstile.working(folder), quiet.alone() as undisturbed:
                before = (folder / "ticks").stat().st_size
                sum(range(5_000_000))
                return undisturbed, (folder / "ticks").stat().st_size - before
        finally:
            peer.kill()


def test_other_jobs_stand_still_while_one_is_timed(tmp_path):
    assert beside_a_peer(tmp_path, "polite") == (True, 0)


def test_a_job_that_never_yields_does_not_block_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(turnstile, "PATIENCE_S", 0.2)
    assert beside_a_peer(tmp_path, "hung")[0] is False
