"""Downloads, against a loopback server that serves small files in the published formats."""

import gzip
import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch

from sepbench import InputError, load_task
from sepbench_datasets.sources import IDX_NAMES, SOURCES, File

GREY = np.random.default_rng(0).integers(256, size=(60, 28, 28), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(60, 3072), dtype=np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10


def idx(array):
    return gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


def cifar():
    records = np.column_stack([LABELS, COLOUR]).reshape(6, -1)
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in [("readme.html", b"x"), *reversed(list(zip(names, map(bytes, records), strict=True)))]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


FILES = dict(zip(IDX_NAMES, map(idx, (GREY[:40], LABELS[:40], GREY[40:], LABELS[40:])), strict=True))
FILES["cifar-10-binary.tar.gz"] = cifar()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        data, fault = FILES[self.path[1:]], self.server.fault
        if fault == "hang up":
            return
        self.send_response(404 if fault == "not found" else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write({"truncated": data[:-20], "wrong": bytes(len(data))}.get(fault, data))

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Stands in for every source, so that no test here can reach a real address."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault = 0, None
        monkeypatch.setenv("SEPBENCH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, source in SOURCES.items():
            files = tuple(File(file.name, f"md5:{hashlib.md5(FILES[file.name]).hexdigest()}") for file in source.files)
            url = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(SOURCES, name, replace(source, url=url, files=files, installed=None))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_is_decoded_and_cached(server):
    task = load_task("mnist")
    assert torch.equal(task.test.x, torch.from_numpy(GREY[40:]).flatten(1) / 255)
    assert task.test.y.tolist() == LABELS[40:].tolist()
    assert (len(task.train), len(task.validation), task.shape) == (37, 3, (1, 28, 28))
    assert task.unlabeled is task.train.x
    assert load_task("mnist").digest == task.digest
    assert server.requests == 4


def test_cifar_batches_are_read_in_order():
    task = load_task("cifar10:split=train")
    assert task.shape == (3, 32, 32)
    assert torch.equal(torch.cat([task.rows.x, task.test.x]), torch.from_numpy(COLOUR) / 255)


def test_subsets_keep_the_files_order():
    task = load_task("mnist:classes=7+3,split=train,per_class=2")
    assert (task.class_names, task.rows.y.tolist()) == (("3", "7"), [0, 1, 0, 1])
    assert torch.equal(task.rows.x, torch.from_numpy(GREY[[3, 7, 13, 17]]).flatten(1) / 255)
    with pytest.raises(InputError, match="only 2 images"):
        load_task("mnist:per_class=3")


@pytest.mark.parametrize("classes", ["3", "3+3", "3+7+3", "3+10", "-1+2"])
def test_bad_classes_are_refused_before_downloading(server, classes):
    with pytest.raises(InputError, match="two or more different numbers"):
        load_task(f"mnist:classes={classes}")
    assert server.requests == 0


@pytest.mark.parametrize("fault", ["truncated", "wrong", "not found", "hang up"])
def test_a_failed_download_keeps_nothing_and_says_what_to_do(server, tmp_path, fault):
    server.fault = fault
    with pytest.raises(InputError) as error:
        load_task("fashion-mnist")
    for needed in (*IDX_NAMES, str(tmp_path / "cache" / "fashion-mnist"), "folder=", "dataset-fashion-mnist"):
        assert needed in str(error.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    server.fault = None
    assert len(load_task("fashion-mnist").test) == 20


def test_a_damaged_cached_file_is_fetched_again(server, tmp_path):
    digest = load_task("mnist").digest
    (tmp_path / "cache" / "mnist" / IDX_NAMES[0]).write_bytes(b"damaged")
    assert load_task("mnist").digest == digest
    assert server.requests == 5


def test_a_folder_is_checked_and_never_written_to(server, tmp_path):
    with pytest.raises(InputError, match=f"{IDX_NAMES[0]} is missing"):
        load_task(f"mnist:folder={tmp_path}")
    for name in IDX_NAMES:
        (tmp_path / name).write_bytes(FILES[name])
    assert len(load_task(f"mnist:folder={tmp_path}").test) == 20
    (tmp_path / IDX_NAMES[1]).write_bytes(b"other")
    with pytest.raises(InputError, match=f"{IDX_NAMES[1]} does not match its checksum"):
        load_task(f"mnist:folder={tmp_path}")
    assert ((tmp_path / IDX_NAMES[1]).read_bytes(), server.requests) == (b"other", 0)


def test_a_recompressed_copy_is_known_by_its_contents(tmp_path):
    file = File("a.gz", "md5:0", f"md5:{hashlib.md5(b'pixels').hexdigest()}")
    copies = {gzip.compress(b"pixels"): True, gzip.compress(b"pixels")[:-9]: False, gzip.compress(b"x"): False}
    for data, known in copies.items():
        (tmp_path / "a.gz").write_bytes(data)
        assert bool(file.found_in(tmp_path)) == known
    (tmp_path / "a").write_bytes(b"pixels")
    assert file.found_in(tmp_path) == tmp_path / "a"


def test_validation_images_can_stand_in_for_the_test_images():
    usual, task = load_task("mnist"), load_task("mnist:score=validation")
    assert torch.equal(task.train.x, usual.train.x)
    assert (len(task.validation), len(task.test)) == (1, 2)
    assert torch.equal(torch.cat([task.validation.x, task.test.x]), usual.validation.x)
    assert torch.equal(torch.cat([task.validation.y, task.test.y]), usual.validation.y)
