import pandas as pd
import pytest
from PIL import Image

import sepbench
from sepbench.claims.page import EXPERIMENTS, write_claims
from sepbench.host.provenance import hardware


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_runs_and_writes_what_it_measured(tmp_path, name):
    started, cheap = [], name in ("cut", "dimension")
    (finding,) = write_claims(tmp_path, [name], started.append, effort=0.2 if cheap else 0.02)
    page = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert started == [finding.title]
    for needed in (f"--only {name}", sepbench.__version__, hardware().split(", ")[-2], f"({name}.png)", f"(#{name})"):
        assert needed in page
    table = pd.read_csv(tmp_path / f"{name}.csv")
    assert table.measured.tolist() == pytest.approx([row.estimate.value for row in finding.measurements])
    assert set(table.panel) == {panel.title for panel in finding.experiment.panels}
    assert ((table.low <= table.measured) & (table.measured <= table.high)).all()
    with Image.open(tmp_path / f"{name}.png") as image:
        assert len(image.getcolors()) > 16
    if cheap:
        assert finding.holds


def test_an_unknown_experiment_is_refused_before_any_runs(tmp_path):
    with pytest.raises(sepbench.InputError, match="Did you mean 'kernel'"):
        write_claims(tmp_path / "out", ["cut", "kernal"])
    assert not (tmp_path / "out").exists()


def test_only_its_own_page_is_overwritten(tmp_path):
    for _ in range(2):
        write_claims(tmp_path, ["cut"], effort=0.01)
    (tmp_path / "README.md").write_text("# Mine")
    with pytest.raises(sepbench.InputError, match="would be replaced"):
        write_claims(tmp_path, ["cut"], effort=0.01)
    assert (tmp_path / "README.md").read_text() == "# Mine"
