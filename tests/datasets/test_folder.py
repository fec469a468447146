import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from sepbench import Box, InputError, load_task


def save(root, name, pixels, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(root / name, **options)


def fill(root, folders, count=5):
    """Flat grey images, whose level counts the files in sorted order."""
    for level, name in enumerate(f"{folder}/{i}.png" for folder in folders.split() for i in range(count)):
        save(root, name, np.full((4, 6), level, np.uint8))


def levels(split):
    return (split.x[:, 0] * 255).round().long()


def test_small_images_of_one_size_are_used_as_they_are(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    for row, name in enumerate(["cat/a.png", "cat/old/b.PNG", "dog/a.bmp", "dog/b.tif"]):
        save(tmp_path, name, pixels[row])
    for stray in ("README.txt", "cat/notes.txt", "cat/._a.png", "cat/Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    save(tmp_path, ".ipynb_checkpoints/a.png", pixels[0])
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    task = load_task(str(tmp_path))
    assert (task.shape, task.class_names, task.box, task.test_only) == ((3, 5, 6), ("cat", "dog"), Box(0, 1), True)
    assert torch.equal(task.test.x, torch.from_numpy(pixels).permute(0, 3, 1, 2).flatten(1)[task.index] / 255)
    assert torch.equal(task.test.y, task.index // 2)
    assert task.warnings == ("Left out, as not images in a class's folder: 'README.txt', 'cat/notes.txt'.",)


def test_photographs_of_any_size_mode_and_orientation_come_out_alike(tmp_path):
    def scene(width, height):
        """A ramp that rises to the right, through the central square from 0.25 to 0.75."""
        ramp = 0.5 + (np.arange(width) + 0.5 - width / 2) / min(width, height) / 2
        return np.tile(ramp.clip(0, 1), (height, 1))

    def grey(width, height):
        return Image.fromarray((255 * scene(width, height)).round().astype(np.uint8))

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path, "a/turned.jpg", grey(400, 300).convert("RGB").rotate(90, expand=True), exif=exif, quality=95)
    save(tmp_path, "a/print.jpeg", grey(300, 500).convert("CMYK"), quality=95)
    save(tmp_path, "b/palette.gif", grey(100, 80))
    save(tmp_path, "b/alpha.png", grey(256, 256).convert("RGBA"))
    save(tmp_path, "c/deep.png", (65535 * scene(320, 240)).astype(np.uint16))
    task = load_task(str(tmp_path))
    assert task.shape == (3, 224, 224)
    assert np.abs(task.test.x.view(5, 3, 224, 224).numpy() - scene(256, 256)[16:-16, 16:-16]).max() < 0.01
    task = load_task(f"{tmp_path}:size=16,channels=1")
    assert np.abs(task.test.x.view(5, 16, 16).numpy() - scene(16, 16)).max() < 0.02


def test_a_share_is_held_out_and_index_counts_the_sorted_files(tmp_path, monkeypatch):
    monkeypatch.setattr("sepbench.host.mapped.LARGE", 500)
    fill(tmp_path, "2 10", count=10)
    task = load_task(str(tmp_path))
    assert (task.shape, task.class_names, len(task.test), len(task.labelled)) == ((1, 4, 6), ("2", "10"), 6, 20)
    assert torch.equal(levels(task.test), task.index)
    assert torch.equal(levels(task.labelled) // 10, task.labelled.y)
    whole = load_task(f"{tmp_path}:test=all")
    assert torch.equal(levels(whole.test), whole.index)
    assert len(whole.test.y[:8].unique()) == 2


@pytest.mark.parametrize(
    ("folders", "rest", "test"),
    [
        ("train/a train/b test/a test/b", range(10), range(10, 20)),
        ("Train/a Train/b val/b", range(10), range(10, 15)),
        ("train/a train/b valid/a test/b", range(15), range(15, 20)),
        ("test/a test/b", [], range(10)),
    ],
)
def test_split_folders_are_the_splits(tmp_path, folders, rest, test):
    fill(tmp_path, folders)
    task = load_task(f"{tmp_path}:test=all")
    assert task.class_names == ("a", "b")
    assert sorted([*levels(task.train), *levels(task.validation)]) == list(rest)
    assert (levels(task.test) - task.index).tolist() == [test[0]] * len(test)
    assert "valid" not in folders or sorted(levels(task.validation)) == list(range(10, 15))


def test_a_class_may_be_called_train(tmp_path):
    fill(tmp_path, "bus train train/steam")
    assert load_task(str(tmp_path)).class_names == ("bus", "train")


def test_faults_are_named(tmp_path):
    save(tmp_path, "loose.png", np.zeros((4, 6), np.uint8))
    with pytest.raises(InputError, match="Give each class a folder"):
        load_task(str(tmp_path))
    fill(tmp_path, "a b")
    with pytest.raises(InputError, match="resize=8 is less than size=16"):
        load_task(f"{tmp_path}:size=16,resize=8")
    (tmp_path / "b" / "3.png").write_bytes((tmp_path / "b" / "3.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"b.3\.png cannot be read as an image"):
        load_task(str(tmp_path))


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
def test_the_filter_is_the_one_named(tmp_path, resample):
    pixels = np.random.default_rng(0).integers(64, 192, size=(20, 20), dtype=np.uint8)
    save(tmp_path, "a/noise.png", pixels)
    found = load_task(f"{tmp_path}:size=6,resize=10,resample={resample}").test.x.view(6, 6)
    scaled = torch.nn.functional.interpolate(torch.tensor(pixels / 255)[None, None], 10, mode=resample, antialias=True)
    assert (found - scaled[0, 0, 2:8, 2:8]).abs().max() < 1.1 / 255


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_every_orientation_comes_out_upright(tmp_path, suffix, channels):
    upright = np.random.default_rng(0).integers(256, size=(6, 8, *channels), dtype=np.uint8)
    flipped = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    for tag, stored in enumerate([*flipped, *(each.swapaxes(0, 1) for each in flipped)], 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tag
        save(tmp_path, f"a/{tag}.{suffix}", stored.copy(), exif=exif, lossless=True)
    task = load_task(str(tmp_path))
    assert ((task.test.x.view(8, -1, 6, 8) * 255).round().numpy() == np.atleast_3d(upright).transpose(2, 0, 1)).all()


def test_numbered_classes_may_have_been_taught_in_the_order_of_text(tmp_path):
    fill(tmp_path, "1 2 10", count=1)
    task = load_task(str(tmp_path))
    assert (task.class_names, task.class_orders) == (("1", "2", "10"), {"ImageFolder": ("1", "10", "2")})
