"""Large arrays pass between processes and into records without being held in memory."""

import sys

import numpy as np
import psutil
import pytest
import torch

from sepbench import InputError, blocks, mapped_zeros
from sepbench.host import mapped
from sepbench.plugins.digests import file_digest
from sepbench.results.header import FileNote, Header, Identity, Job, Origin, StoredSpec
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.running import shipping
from sepbench.running.parcels import Parcel


@pytest.mark.parametrize("make", [mapped_zeros, torch.zeros])
@pytest.mark.parametrize("travel", [lambda parcel: parcel, lambda parcel: parcel.inline().spilled(), Parcel.inline])
def test_views_arrive_equal_and_each_opening_is_private(make, travel):
    x = make((3000, 1000)).copy_(torch.arange(3e6).view(3000, 1000))
    sent = [x, x[5:9], x[7:, 3::2], x.T, x[:0], x[4, 4], x.numpy(), x.view(torch.int32)[1:], torch.ones(3)]
    parcel = Parcel.of(sent)
    assert len(parcel.parts[0]) < 2000
    first, second = travel(parcel).open(), travel(parcel).open()
    first[0].zero_()
    mapped.release()
    assert not first[0].any() and x.any()
    assert all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(second, sent, strict=True))


def test_a_mapped_tensor_is_not_copied():
    x = mapped_zeros((3000, 1000))
    assert Parcel.of(x[1000:]).parts[1:] == (mapped.locate(x.data_ptr())[0],)


def record_of(**arrays):
    spec, words = StoredSpec(name="a", params={}), ("dataset", "model", "defense", "params", "label", "adversary")
    who = Identity(**dict.fromkeys(words, "a"), adversary_params="", verifier="", oblivious=False, norm="2", seed=0)
    job = Job(identity=who, dataset=spec, model=spec, defense=spec, attacks=(), eps=(1,), points=1)
    origin = Origin(command="", version="", hardware="", libraries="")
    return Record(Header(job=job, origin=origin, outcome="done"), arrays)


def test_large_witnesses_are_streamed_checked_and_readable_by_numpy(tmp_path, monkeypatch):
    witness, store, peaks = mapped_zeros((500, 50_000)), Store(tmp_path), []
    for rows in blocks(witness):
        witness[rows] = torch.arange(rows.start, rows.stop)[:, None]
    release, before = mapped.Mapping.release, psutil.Process().memory_info().rss
    monkeypatch.setattr(
        mapped.Mapping, "release", lambda self: (peaks.append(psutil.Process().memory_info().rss), release(self))
    )
    path = store.path_of(store.write(record_of(witness=witness[:499].numpy(), y=np.arange(3))).header.job)
    (read,) = store.read().records
    peaks.append(psutil.Process().memory_info().rss)
    assert sys.platform != "linux" or max(peaks) - before < witness.nbytes / 2
    assert read.arrays["witness"].flags.aligned and np.array_equal(read.arrays["witness"], witness[:499])
    with np.load(path) as plain:
        assert np.array_equal(plain["witness"][:, -1], np.arange(499))
    with path.open("r+b") as file:
        file.seek(witness.nbytes // 2)
        file.write(b"!")
    assert "checksum" in store.read().damaged[0]


@pytest.mark.parametrize("name", ["net.py", "hub"])
def test_files_travel_as_they_were_planned(tmp_path, name):
    (tmp_path / "hub").mkdir()
    for file, text in {"net.py": "import hub.layers", "hub/layers.py": "", "hub/config.json": "{}"}.items():
        (tmp_path / file).write_text(text)
    note = FileNote(role="parameter", given=name, path=str(tmp_path / name), digest=file_digest(tmp_path / name))
    parcel = shipping.packed(note, elsewhere=True)
    assert shipping.placed(note, parcel, tmp_path / "scratch") == tmp_path / name
    (tmp_path / "hub" / "layers.py").write_text("edited = True")
    copy = shipping.placed(note, parcel, tmp_path / "scratch")
    assert (copy.parent / "hub" / "layers.py").read_text() == ""
    with pytest.raises(InputError, match="changed during the run"):
        shipping.placed(note, shipping.packed(note, elsewhere=False), tmp_path / "other")
