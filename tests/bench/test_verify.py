"""`verify` catches edits, even by someone who mends the checksum and regenerates the tables."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from sepbench import load_task
from sepbench.results.header import FileNote
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.running.publish import publish
from sepbench.verify import sharing
from support.command import sepbench

PLUGIN = """
import pathlib, numpy, torch, sepbench
pathlib.Path(__file__).with_name("ran").touch()

@sepbench.defense("noisy")
def noisy(setting):
    return lambda x: setting.base(x + 0.1 * torch.randn_like(x))

class Boastful:
    def __init__(self, base):
        self.base = base

    def __call__(self, x):
        return self.base(x)

    def certify(self, x, y, threat):
        return sepbench.Certificate(torch.full((len(x),), 0.06, dtype=torch.float64), 0.001)

@sepbench.defense("boastful")
def boastful(setting):
    return Boastful(setting.base)

class Sampling(Boastful):
    def certify(self, x, y, threat):
        noise = torch.from_numpy(numpy.random.default_rng().normal(0, 1e-3, len(x)))
        lead = self.base.logits(x).detach().topk(2).values.diff().abs()[:, 0]
        return sepbench.Certificate((1e-3 * lead + noise).clamp(min=0) / 10, 1e-4)

@sepbench.defense("sampling")
def sampling(setting):
    return Sampling(setting.base)

@sepbench.defense("plain")
def plain(setting):
    return lambda x: setting.base(x)

@sepbench.defense("opaque")
def opaque(setting):
    return lambda x: torch.from_numpy((x.detach().numpy()[:, 2] * 2.9).astype(int).clip(0, 2))

class Overreaching(Boastful):
    def certify(self, x, y, threat):
        return sepbench.Certificate(torch.ones(len(x), dtype=torch.float64) * (torch.arange(len(x)) < 10))

@sepbench.defense("overreaching")
def overreaching(setting):
    return Overreaching(setting.base)
"""


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    out = tmp_path_factory.mktemp("honest")
    flags = ["--dataset", "iris", "--model", "linear", "--eps", 0.05, "--eps", 0.2, "--jobs", 1]
    flags += ["--defense", "undefended", "--defense", "lipschitz:diameter=1", "--attack", "strong:audit=4"]
    assert sepbench("run", *flags, "--attack", "oblivious:k=4", "--out", out).code == 0
    return out


@pytest.fixture
def folder(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "copy")


def forge(folder, edit, *, defense="undefended", adversary="strong"):
    """Leave one record in the folder, edited, with its checksum and tables made again."""
    store = Store(folder)
    for record in store.read().records:
        store.path_of(record.header.job).unlink()
        if (record.header.job.identity.defense, record.header.job.identity.adversary) == (defense, adversary):
            arrays = {name: array.copy() for name, array in record.arrays.items()}
            store.write(Record(edit(record.header, arrays) or record.header, arrays))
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
    for name in [name for name in arrays if name.startswith("witness")]:
        arrays[name] = arrays[name][:0]


def certify_everything(header, arrays):
    arrays["certified"][:] = True


def change_an_answer(header, arrays):
    arrays["clean"][0] = (arrays["clean"][0] + 1) % 3


def raise_the_floor(header, arrays):
    levels = tuple(level.model_copy(update={"separation": 0.4}) for level in header.score.levels)
    return header.model_copy(update={"score": header.score.model_copy(update={"levels": levels})})


def changed(model, path, **fields):
    """A copy of a header with other values in the part at `path`."""
    if not path:
        return model.model_copy(update=fields)
    name, _, rest = path.partition(".")
    return model.model_copy(update={name: changed(getattr(model, name), rest, **fields)})


def store_certificates_as_numbers(header, arrays):
    hide_the_witnesses(header, arrays)
    arrays["certified"] = np.ones_like(arrays["certified"], np.int16)


def stretch_the_radii(header, arrays):
    arrays["radius"] *= 100


def stretch_the_radii_beyond_the_grid(header, arrays):
    arrays["radius"][arrays["certified"][-1]] *= 100


def edit_the_parameters(header, arrays):
    return changed(header, "job.identity", params="strength=9")


def relabel_the_adversary(header, arrays):
    return changed(header, "job.identity", adversary_params="effort=100")


def relabel_the_adversary_everywhere(header, arrays):
    attack = header.job.attacks[0].model_copy(update={"params": {"effort": "100"}})
    return changed(relabel_the_adversary(header, arrays), "job", attacks=(attack,))


def invent_a_version(header, arrays):
    return changed(header, "job", adversary_version="99")


def renumber_the_points(header, arrays):
    arrays["index"] += 1


def excuse_abstentions(header, arrays):
    arrays["abstention"] = np.full_like(arrays["upper"], np.inf)
    del arrays["witness_label"]
    return changed(header, "score", sampled=True)


def invent_a_release(header, arrays):
    return changed(header, "origin", version="0.1.9")


def blame_a_missing_attack(header, arrays):
    note = FileNote(role="plugin", given="attack strong", path="gone.py", digest="0" * 64)
    return changed(relabel_the_adversary_everywhere(header, arrays), "job", files=(note,))


def rename_the_proofs(header, arrays):
    return changed(header, "score", provers=tuple(changed(p, "", name="exact") for p in header.score.provers))


def edit_an_array(name, value):
    return lambda header, arrays: arrays[name].__setitem__(..., value(arrays[name]))


def edit_the_header(path, **fields):
    return lambda header, arrays: changed(header, path, **fields)


def withhold_one_witness(header, arrays):
    gone = np.flatnonzero(arrays["witness_level"] == 1)[0]
    arrays["upper"][arrays["witness_point"][gone]] = np.inf
    arrays.update({name: np.delete(array, gone, 0) for name, array in arrays.items() if name.startswith("witness")})


def credit_an_attack(header, arrays):
    return changed(header, "score", steps=(changed(header.score.steps[0], "", queries=7), *header.score.steps[1:]))


def pass_for_random(header, arrays):
    return changed(header, "score", repeatable=False)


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
        (store_certificates_as_numbers, "certified is int16"),
        (stretch_the_radii, "cannot be proven again"),
        (stretch_the_radii_beyond_the_grid, "cannot be proven again"),
        (edit_the_parameters, "has the parameters"),
        (relabel_the_adversary, "another adversary"),
        (relabel_the_adversary_everywhere, "budgets"),
        (invent_a_version, "version"),
        (renumber_the_points, "other numbers"),
        (excuse_abstentions, "wrong rule"),
        (invent_a_release, "has the format of"),
        (blame_a_missing_attack, "budgets"),
        (rename_the_proofs, "other proofs"),
        (pass_for_random, "wrong rule"),
        (edit_an_array("witness_label", lambda labels: labels + 1), "another label"),
        (edit_an_array("witness_step", lambda steps: 0), "credited to another stage"),
        (edit_an_array("prover", lambda provers: np.where(provers < 0, -1, provers.max() + 1)), "another proof"),
        (withhold_one_witness, "1 more points"),
        (credit_an_attack, "does other work"),
        (edit_the_header("score", statistics="cells=1"), "statistics"),
        (edit_the_header("score.timing", base_evals=0.0), "base_evals"),
        (edit_the_header("score.timing", query_us=1e-6), "as fast"),
        (edit_the_header("about", description="Unbreakable."), "describes another"),
        (edit_the_header("job.identity", threat="Anything goes."), "another threat model"),
    ],
)
def test_a_forged_record(folder, edit, complaint):
    forge(folder, edit)
    outcome = sepbench("verify", folder)
    assert outcome.code == 1
    assert complaint in outcome.out and "iris / linear / undefended / strong" in outcome.out


def test_a_forged_padding(folder):
    forge(folder, edit_an_array("padding", lambda padding: 9), defense="lipschitz")
    assert "`padding` is not" in sepbench("verify", folder).out


def invent_mean_errors(header, arrays):
    arrays["errors"] = np.zeros((3, len(arrays["y"])), np.int64)
    return changed(header, "score", draws=64)


@pytest.mark.parametrize(
    ("edit", "complaint"), [(use_the_clean_point, "classified correctly"), (invent_mean_errors, "no mean errors")]
)
def test_a_forged_oblivious_record(folder, edit, complaint):
    forge(folder, edit, defense="lipschitz", adversary="oblivious")
    outcome = sepbench("verify", folder)
    assert outcome.code == 1 and complaint in outcome.out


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


@pytest.fixture(scope="module")
def outsiders(tmp_path_factory):
    out = tmp_path_factory.mktemp("outsiders")
    (out / "mine.py").write_text(PLUGIN)
    flags = ["--dataset", "iris", "--model", "linear", "--eps", 0.05, "--eps", 0.2, "--attack", "pgd", "--jobs", 1]
    flags += ["--defense", "noisy", "--defense", "boastful", "--defense", "plain", "--defense", "opaque"]
    flags += ["--defense", "sampling", "--defense", "overreaching", "--defense", "gaussian:sigma=0.5,n=100"]
    outcome = sepbench("run", "--plugin", out / "mine.py", *flags, "--out", out / "run")
    assert outcome.code == 1 and "'overreaching' has a false certificate" in outcome.out + outcome.err
    return out


def unflag(header, arrays):
    assert header.score.flags
    return changed(header, "score", flags=(), false_certificate="")


def pass_a_claim_off_as_ours(header, arrays):
    return changed(header, "score", claimed=False)


def lower_alpha(header, arrays):
    return changed(header, "score", alpha=1e-9)


def blank_alpha(header, arrays):
    return changed(header, "score", alpha=np.nan)


def forget_the_abstentions(header, arrays):
    arrays["abstention"][:] = np.inf


def certify_a_few_more_as_if_by_chance(header, arrays):
    row = np.flatnonzero((arrays["clean"] == arrays["y"]) & ~arrays["certified"][1] & (arrays["upper"] > 0.2))[0]
    arrays["radius"][row], arrays["certified"][:, row] = 0.2, True
    return pass_for_random(header, arrays)


def certify_one_more(header, arrays):
    row = np.flatnonzero((arrays["radius"] > 0) & (arrays["upper"] > 0.2))[0]
    arrays["radius"][row], arrays["certified"][0, row] = 0.05, True


def halve_the_errors(header, arrays):
    arrays["errors"] //= 2


def withhold_some_witnesses(header, arrays):
    """And mend all that follows from them."""
    kept = arrays["witness_level"] != 1
    arrays["upper"][arrays["witness_point"][~kept]] = np.inf
    for name in ("witness", "witness_point", "witness_level", "witness_step", "witness_label"):
        arrays[name] = arrays[name][kept]


@pytest.mark.parametrize(
    ("defense", "edit", "complaint"),
    [
        ("boastful", unflag, "lacks the flag certificate-broken"),
        ("boastful", pass_a_claim_off_as_ours, "only claimed"),
        ("boastful", lower_alpha, "no such certificate"),
        ("boastful", blank_alpha, "no number"),
        ("opaque", unflag, "lacks the flag no-gradient-or-proof"),
        ("overreaching", unflag, "its certificate is false"),
        ("gaussian", forget_the_abstentions, "lacks the flag abstention-hides-errors"),
        ("gaussian", certify_a_few_more_as_if_by_chance, "cannot be proven again"),
        ("sampling", certify_one_more, "cannot be proven again"),
        ("noisy", halve_the_errors, "mean error"),
        ("plain", withhold_some_witnesses, "more points than it records"),
    ],
)
def test_a_forged_record_of_an_outside_defense(outsiders, tmp_path, defense, edit, complaint):
    folder = shutil.copytree(outsiders / "run", tmp_path / "copy")
    forge(folder, edit, defense=defense, adversary="pgd")
    outcome = sepbench("verify", folder)
    assert outcome.code == 1 and complaint in outcome.out


@pytest.mark.parametrize(
    "edit", [store_certificates_as_numbers, stretch_the_radii, edit_the_parameters, relabel_the_adversary]
)
def test_a_forged_record_of_the_first_format(tmp_path, edit):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "copy")
    forge(folder, edit)
    assert "iris / linear / undefended / strong" in sepbench("verify", folder).out


def test_processes_share_the_records(folder, monkeypatch):
    monkeypatch.setattr(sharing, "_WORTH_SHARING_S", 0)
    next(folder.glob("models/*")).write_bytes(b"")
    assert sepbench("verify", folder, "--jobs", 2).out.count("is damaged") == 4


def test_a_strangers_plugin_runs_only_when_asked(outsiders, tmp_path, monkeypatch):
    assert (outcome := sepbench("verify", outsiders / "run")).code == 0, outcome.out
    monkeypatch.setenv("SEPBENCH_CACHE", str(tmp_path / "another user"))
    (outsiders / "ran").unlink()
    outcome = sepbench("verify", outsiders / "run")
    assert outcome.code == 1 and "--plugin mine.py" in outcome.out
    assert not (outsiders / "ran").exists()
    assert sepbench("verify", outsiders / "run", "--plugin", outsiders / "mine.py").code == 0
