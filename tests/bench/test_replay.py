"""A run's proofs: written, replayed from the folder alone, used by `verify`, and asked of a plugin."""

import shutil

import numpy as np
import onnx
import pytest

from sepbench.results.proofs import name_of
from sepbench.results.store import Store
from sepbench_checker.files import document, read_file
from sepbench_verifiers.proofs.files import digest, packed
from support.command import results, sepbench

PLUGIN = """
from dataclasses import replace
import sepbench
from sepbench_defenses.verifiers.auto import auto

def mine(setting, spoil):
    (method,) = (each for each in auto(setting) if each.name == "branch-and-bound")
    return [replace(method, proofs=lambda target, query: spoil(method.proofs(target, query)))]

@sepbench.verifier("honest")
def honest(setting):
    "Hands in proofs."
    return mine(setting, lambda found: found)

@sepbench.verifier("careless")
def careless(setting):
    "Hands in the wrong points' proofs."
    return mine(setting, lambda found: replace(found, files=[b"", *found.files[:-1]]))
"""
SMALL = ("--dataset", "iris", "--eps", 0.02, "--eps", 0.05, "--points", 12, "--attack", "none", "--jobs", 1, "--proofs")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    done = sepbench("run", *SMALL, "--model", "mlp", "--model", "forest:trees=5", "--norm", "inf", "--out", out)
    assert done.code == 0, done.err
    return out


def test_every_certified_point_replays_from_a_copy_of_the_folder_and_in_verify(run, tmp_path):
    rows = results(run)
    assert (rows.replayed == 1).all() and (rows.adv_risk_certified < 0.6).all()
    done = sepbench("replay", copy := shutil.copytree(run, tmp_path / "copy"))
    assert done.code == 0 and "not replayable" not in done.out.lower()
    assert sepbench("verify", copy, "--jobs", 1).code == 0

    next(copy.glob("proofs/*/*.proof")).unlink()
    assert sepbench("replay", copy).code == sepbench("verify", copy, "--jobs", 1).code == 1


@pytest.mark.parametrize("edit", ["weights", "eps", "label"])
def test_an_edit_with_all_digests_made_to_fit_is_rejected(run, tmp_path, edit):
    store = Store(shutil.copytree(run, tmp_path / "copy"))
    folder = next(store.folder.glob("proofs/*/model.onnx")).parent
    (record,) = (each for each in store.read().records if each.header.score.proofs == folder.name)
    model, claims = onnx.load(folder / "model.onnx"), document(read_file(folder / "claims"))
    if edit == "weights":
        last = model.graph.initializer[-2]
        last.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(last), last.name))
    else:
        claims[edit] = claims["eps"] * 40 if edit == "eps" else np.roll(claims["label"], 1)
    onnx.save(model, folder / "model.onnx")
    (folder / "claims").write_bytes(packed(claims))
    for path in folder.glob("*.proof"):
        path.write_bytes(packed(document(read_file(path)) | {"model": digest(model.SerializeToString())}))
    name = name_of(read_file(folder / "model.onnx"), read_file(folder / "claims"))
    folder.rename(folder.with_name(name))
    score = record.header.score.model_copy(update={"proofs": name})
    store.write(type(record)(record.header.model_copy(update={"score": score}), record.arrays))
    done = sepbench("replay", store.folder)
    assert done.code == 1 and ("other points" if edit == "label" else "does not hold") in done.out


@pytest.mark.parametrize("verifier", ["honest", "careless"])
def test_a_plugins_certificate_is_proved_only_if_its_proofs_replay(tmp_path, verifier):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    done = sepbench("run", *SMALL, "--plugin", plugin, "--verifier", verifier, "--out", out := tmp_path / "run")
    assert done.code == 0, done.err
    (record,) = Store(out).read().records
    assert record.header.score.claimed == (verifier == "careless") == (results(out).replayed < 1).all()
    assert sepbench("verify", out, "--jobs", 1).code == 0
