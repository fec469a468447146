"""`verify` catches edits, even by someone who mends the checksum and regenerates the tables."""

import shutil

import pytest

from sepbench import load_task
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.running.publish import publish
from support.command import sepbench

PLUGIN = """
import pathlib, torch, sepbench
pathlib.Path(__file__).with_name("ran").touch()

@sepbench.defense("noisy")
def noisy(setting):
    return lambda x: setting.base(x + 0.02 * torch.randn_like(x))
"""


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    out = tmp_path_factory.mktemp("honest")
    flags = ["--dataset", "iris", "--model", "linear", "--eps", 0.05, "--eps", 0.2, "--jobs", 1]
    flags += ["--defense", "undefended", "--defense", "lipschitz:diameter=1", "--attack", "strong"]
    assert sepbench("run", *flags, "--attack", "oblivious:k=4", "--out", out).code == 0
    return out


@pytest.fixture
def folder(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "copy")


def forge(folder, edit, *, defense="undefended", adversary="strong"):
    store = Store(folder)
    (record,) = (
        record
        for record in store.read().records
        if (record.header.job.identity.defense, record.header.job.identity.adversary) == (defense, adversary)
    )
    store.write(Record(edit(record.header, record.arrays) or record.header, record.arrays))
    publish(store, [])


def test_an_honest_folder_passes_wherever_it_is(folder):
    outcome = sepbench("verify", folder)
    assert outcome.code == 0, outcome.out
    assert "Verified 4 records" in outcome.out


def move_a_witness(header, arrays):
    arrays["witness"][arrays["witness_level"].argmin()] += 1


def claim_a_smaller_eps(header, arrays):
    arrays["witness_level"][:] = 0


def use_the_clean_point(header, arrays):

    arrays["witness"][0] = load_task("iris").test.x[arrays["witness_point"][0]].numpy()


def hide_the_witnesses(header, arrays):
    for name in ("witness", "witness_point", "witness_level", "witness_step"):
        arrays[name] = arrays[name][:0]


def certify_everything(header, arrays):
    arrays["certified"][:] = True


def change_an_answer(header, arrays):
    arrays["clean"][0] = (arrays["clean"][0] + 1) % 3


def raise_the_floor(header, arrays):
    levels = tuple(level.model_copy(update={"separation": 0.4}) for level in header.score.levels)
    return header.model_copy(update={"score": header.score.model_copy(update={"levels": levels})})


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (move_a_witness, "beyond ε"),
        (claim_a_smaller_eps, "beyond ε"),
        (use_the_clean_point, "classified correctly"),
        (hide_the_witnesses, "conflicts among the survivors"),
        (certify_everything, "cannot be proven again"),
        (change_an_answer, "answers otherwise"),
        (raise_the_floor, "separation is"),
    ],
)
def test_a_forged_record(folder, edit, complaint):
    forge(folder, edit)
    outcome = sepbench("verify", folder)
    assert outcome.code == 1
    assert complaint in outcome.out and "iris / linear / undefended / strong" in outcome.out
    assert "lipschitz" not in outcome.out


def test_a_forged_oblivious_record(folder):
    forge(folder, use_the_clean_point, defense="lipschitz", adversary="oblivious")
    outcome = sepbench("verify", folder)
    assert outcome.code == 1 and "classified correctly" in outcome.out


def test_an_edited_table_names_the_row(folder):
    header, first, *rest = (folder / "results.csv").read_text().splitlines()
    (folder / "results.csv").write_text("\n".join([header, first.replace(",0.05,0,45,", ",0.05,0,46,"), *rest]))
    outcome = sepbench("verify", folder)
    assert outcome.code == 1
    assert "eps=0.05" in outcome.out and "n=46" in outcome.out


@pytest.mark.parametrize("pattern", ["records/*", "models/*", "README.md", "results.csv"])
def test_a_flipped_byte(folder, pattern):
    victim = next(folder.glob(pattern))
    data = bytearray(victim.read_bytes())
    # Byte 100 is content in each of them. Some bytes of a zip archive, such as its dates, mean nothing.
    data[100] ^= 1
    victim.write_bytes(data)
    outcome = sepbench("verify", folder)
    assert outcome.code == 1 and victim.name in outcome.out


def test_a_deleted_record(folder):
    next(folder.glob("records/*")).unlink()
    assert "has no record" in sepbench("verify", folder).out


def test_a_strangers_plugin_runs_only_when_asked(tmp_path, monkeypatch):
    plugin, out = tmp_path / "noisy.py", tmp_path / "out"
    plugin.write_text(PLUGIN)
    flags = ["--dataset", "iris", "--model", "linear", "--eps", 0.2, "--attack", "random-search", "--jobs", 1]
    assert sepbench("run", "--plugin", plugin, "--defense", "noisy", *flags, "--out", out).code == 0
    assert sepbench("verify", out).code == 0

    monkeypatch.setenv("SEPBENCH_CACHE", str(tmp_path / "another user"))
    (tmp_path / "ran").unlink()
    outcome = sepbench("verify", out)
    assert outcome.code == 1 and "--plugin noisy.py" in outcome.out
    assert not (tmp_path / "ran").exists()
    assert sepbench("verify", out, "--plugin", plugin).code == 0
