import argparse
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import sepbench
from sepbench.adapters.readers.checkpoints import load_weights


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


def zeros(state):
    return {name: value * 0 for name, value in state.items()}


def on_gpu(state, path):
    """The file as a GPU would have written it: each storage's place is the pickled string "cuda:0"."""
    torch.save(state, path.with_name("cpu.pth"))
    with zipfile.ZipFile(path.with_name("cpu.pth")) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    with pytest.raises(RuntimeError, match="CUDA") if not torch.cuda.is_available() else torch.no_grad():
        torch.load(path)


SAVERS = {
    "bare": torch.save,
    "safetensors": safetensors.torch.save_file,
    "before torch 1.6": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "on a GPU": on_gpu,
    "DataParallel": lambda state, path: torch.save({"model": prefixed(state, "module."), "epoch": 9}, path),
    "compiled": lambda state, path: torch.save({"ckpt": {"g": prefixed(state, "_orig_mod.module.")}}, path),
    "Lightning": lambda state, path: torch.save({"state_dict": prefixed(state, "net."), "callbacks": {}}, path),
    "in a list": lambda state, path: torch.save({"state_dict": [state]}, path),
    "beside an average": lambda state, path: torch.save({"ema": zeros(state), "model": state}, path),
    "with its script's notes": lambda state, path: torch.save(
        {
            "optimizer": {"state": {0: {"step": torch.ones(())}}},
            "best": np.float64(0.9),
            "losses": np.ones(3, "f4"),
            "args": argparse.Namespace(lr=0.1),
            "model_state_dict": state,
        },
        path,
    ),
}


@pytest.mark.parametrize("how", SAVERS)
def test_weights_load_as_scripts_save_them(tmp_path, how):
    trained, blank = network(), network()
    trained(torch.randn(8, 3))
    SAVERS[how](trained.state_dict(), tmp_path / "saved.bin")
    load_weights(blank, tmp_path / "saved.bin")
    assert all(torch.equal(value, trained.state_dict()[name]) for name, value in blank.state_dict().items())


def test_a_network_may_have_been_put_behind_a_normalisation(tmp_path):
    trained, wrapper = network(), nn.Module()
    wrapper.register_buffer("mean", torch.ones(3))
    wrapper.inner = network()
    torch.save(trained.state_dict(), tmp_path / "w.pth")
    load_weights(wrapper, tmp_path / "w.pth")
    assert torch.equal(wrapper.inner[2].weight, trained[2].weight)


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (lambda state: {name: value for name, value in state.items() if name != "1.running_var"}, "lacks.*running_var"),
        (lambda state: state | {"3.weight": torch.ones(2)}, "module lacks.*3.weight"),
        (lambda state: state | {"0.weight": torch.ones(4, 5)}, r"\(4, 5\) in the file and \(4, 3\)"),
        (lambda state: {"teacher": state, "student": zeros(state)}, "several sets.*teacher, student"),
        (lambda state: {"epoch": 3}, "holds no weights"),
        (lambda state: network(), "pickled torch.nn.*state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, saved, complaint):
    torch.save(saved(network().state_dict()), tmp_path / "w.pth")
    with pytest.raises(sepbench.InputError, match=complaint):
        load_weights(network(), tmp_path / "w.pth")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("save", [torch.save, lambda saved, path: path.write_bytes(pickle.dumps(saved))])
def test_code_in_a_checkpoint_never_runs(tmp_path, save):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"model": network().state_dict(), "note": MakesFolder()}, tmp_path / "w.pth")
    with pytest.raises(sepbench.InputError):
        load_weights(network(), tmp_path / "w.pth")
    assert not (tmp_path / "made").exists()
