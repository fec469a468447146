"""Files that other libraries saved answer as those libraries do when they load them again."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import sepbench
from sepbench.running.plan import Plan
from sepbench.suites.experiment import read_experiment
from sepbench.suites.suite import Suite

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=300).round(1), "job": RNG.choice(["chef", "nurse", "pilot"], 300)})
Y = (TABLE.a + 1.5 * (TABLE.job == "chef") - (TABLE.job == "pilot") + RNG.normal(size=300) > 0).to_numpy() * 1
CODED = TABLE.astype({"job": "category"})


def answers(path, table, rows=slice(None)):
    """Through a CSV file, whose text has no categories."""
    table.assign(label=Y)[rows].to_csv(path.with_name("test.csv"), index=False)
    built = sepbench.build(f"{path.with_name('test.csv')}:test=all", model=str(path))
    return built.setting.base(built.task.test.x).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "binary:logitraw", "n_estimators": 2},
        {"booster": "gblinear", "n_estimators": 20, "early_stopping_rounds": 2},
        {"n_estimators": 20, "early_stopping_rounds": 2},
    ],
)
def test_xgboost_answers_as_its_classifier(tmp_path, options):
    xgboost, x = pytest.importorskip("xgboost"), TABLE[["a"]]
    fitted = xgboost.XGBClassifier(n_jobs=1, **options).fit(x[:200], Y[:200], eval_set=[(x[200:], Y[200:])], verbose=0)
    fitted.save_model(tmp_path / "m.json")
    assert np.array_equal(answers(tmp_path / "m.json", x), fitted.predict(x))


def test_xgboost_keeps_its_categories_where_the_test_rows_lack_one(tmp_path):
    xgboost, rows = pytest.importorskip("xgboost"), TABLE.job != "chef"
    fitted = xgboost.XGBClassifier(n_estimators=20, enable_categorical=True, early_stopping_rounds=2, n_jobs=1)
    fitted.fit(CODED, Y, eval_set=[(CODED, Y)], verbose=0).save_model(tmp_path / "m.json")
    if hasattr(fitted.get_booster(), "get_categories"):
        assert np.array_equal(answers(tmp_path / "m.json", TABLE, rows), fitted.predict(CODED[rows]))
    else:
        with pytest.raises(sepbench.InputError, match="does not say which categories of 'job'"):
            answers(tmp_path / "m.json", TABLE, rows)


def test_lightgbm_finds_its_columns_by_name(tmp_path):
    x = TABLE[["a"]].assign(b=RNG.normal(size=300))
    fitted = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(x, Y)
    row = sepbench.evaluate(fitted, x[["b", "a"]], Y, eps=0, attacks="none").iloc[0]
    assert row.risk == pytest.approx(1 - fitted.score(x, Y))


@pytest.mark.parametrize("kind", ["cbm", "json"])
def test_catboost_gets_its_text_columns(tmp_path, kind):
    catboost = pytest.importorskip("catboost")
    fitted = catboost.CatBoostClassifier(5, cat_features=["job"], thread_count=1, verbose=0, allow_writing_files=False)
    fitted.fit(TABLE, Y).save_model(tmp_path / f"m.{kind}", kind, pool=catboost.Pool(TABLE, Y, cat_features=["job"]))
    assert np.array_equal(answers(tmp_path / f"m.{kind}", TABLE[["job", "a"]]), fitted.predict(TABLE))


def test_an_export_that_this_torch_cannot_read_is_not_called_something_else(tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr("net/archive_format", "pt2")
        archive.writestr("net/archive_version", "99")
    with pytest.raises(sepbench.InputError, match=r"is a torch\.export file that torch .* cannot read"):
        answers(tmp_path / "net.pt2", TABLE)


@pytest.mark.parametrize(
    ("kind", "options", "exact"),
    [
        ("ViT", {"size": {"height": 12, "width": 16}}, True),
        ("Bit", {"do_resize": False, "crop_size": {"height": 8, "width": 20}}, True),
        ("Levit", {"size": {"shortest_edge": 14}, "crop_size": {"height": 14, "width": 14}}, False),
        ("MobileViT", {"size": {"shortest_edge": 9}, "crop_size": {"height": 8, "width": 8}}, False),
    ],
)
def test_a_hugging_face_model_sees_its_own_processors_pixels(tmp_path, kind, options, exact):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=5)
    images = RNG.integers(60, 200, (40, 12, 16, 3)).astype("u1")
    with sepbench.global_seed(0), torch.no_grad():
        network = transformers.ResNetForImageClassification(config).eval()
        pixels = processor([Image.fromarray(image) for image in images], return_tensors="pt")
        network.classifier[1].bias -= network(**pixels).logits.mean(0)
        scores = network(**pixels).logits
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    built = sepbench.build(sepbench.Task.from_arrays(x_test=images / 255, y_test=scores.argmax(1)), model=tmp_path)
    base, test = built.setting.base, built.task.test
    assert torch.equal(base(test.x), test.y) and isinstance(base.source, torch.nn.Module) == exact
    # Where the processor resizes, the gradients come from a close copy, which no verifier reads.
    assert (base.logits(test.x) - scores).abs().max() < (1e-3 if exact else 0.2) * scores.abs().max()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 14, "width": 14}}),
        ("ConvNext", {"size": {"shortest_edge": 14}, "crop_pct": 0.875, "resample": 3}),
        ("MobileViT", {"size": {"shortest_edge": 9}, "crop_size": {"height": 8, "width": 8}}),
    ],
)
def test_a_hugging_face_models_own_processor_frames_photographs_and_only_once(tmp_path, kind, options):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=2)
    photos = [Image.fromarray(RNG.integers(256, size=(32, 40 + i, 3), dtype="u1")) for i in range(12)]
    with sepbench.global_seed(0), torch.no_grad():
        network = transformers.ResNetForImageClassification(config).eval()
        pixels = processor(photos, return_tensors="pt")
        network.classifier[1].bias -= network(**pixels).logits.mean(0)
        scores = network(**pixels).logits
    model, labels = tmp_path / "model", scores.argmax(1)
    for part in (network, processor):
        part.save_pretrained(model)
    for place, (photo, label) in enumerate(zip(photos, labels.tolist(), strict=True)):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        photo.save(folder / f"{place:02}.png")
    with pytest.raises(sepbench.InputError, match=r"already cropped them to 224×224.*photos:processor=/"):
        sepbench.build(f"{tmp_path / 'photos'}:test=all", model=model)
    plan, keys = Plan(sepbench.Registry()), {"defense": "undefended", "eps": 0.1}
    plan.add_suite(Suite((read_experiment({"dataset": f"{tmp_path}/photos", "model": str(model), **keys}),)))
    (task,) = plan.tasks.values()
    base, own = sepbench.build(task, model=model).setting.base, scores[labels.argsort(stable=True)][task.index]
    assert torch.equal(base(task.test.x), task.test.y) and isinstance(base.source, torch.nn.Module)
    assert (base.logits(task.test.x) - own).abs().max() < 1e-3 * own.abs().max()
