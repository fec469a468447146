"""The look of every plot. Series differ in marker and dash as well as colour, so that they survive print."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from PIL import Image

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The palette of Okabe and Ito, which the colour-blind can tell apart, without its pale yellow."""
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*", "<", ">", "h")
DASHES = ("-", "--", "-.", ":")
FLOOR = "#555555"
"""The colour of S(2ε), and of any other line that comes from theory."""

_RULES: dict[str, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "figure.constrained_layout.use": True,
    "figure.dpi": 110,
    "figure.titlesize": 10,
    "figure.labelsize": 9,
    "font.size": 9,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    # Conferences refuse the Type 3 fonts that are the default.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "sepbench",
    # Names come from plugins and files: a dollar sign in one is a dollar sign.
    "text.parse_math": False,
}


def series(index: int, **changes: Any) -> dict[str, Any]:
    """Keywords of `Axes.plot` for the series with this number."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        **changes,
    }


@contextmanager
def styled() -> Iterator[None]:
    """Build and save figures inside this block. It ignores the user's matplotlibrc, and restores it after.

    Text is never read as mathtext, so a logarithmic axis needs `plain_log_ticks`.
    """
    with matplotlib.style.context(["default", _RULES]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def plain_log_ticks(axis: matplotlib.axis.Axis) -> None:
    """Label a logarithmic axis 0.1, 1, 10."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def png(figure: Figure) -> bytes:
    """The figure in 256 colours, in under half the space. Median cut keeps the tints of large areas."""
    raw, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(raw, format="png", pil_kwargs={"compress_level": 1})
    image = Image.open(raw).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)
    image.save(packed, format="png", optimize=True)
    return packed.getvalue()


def saved(figure: Figure, kind: str) -> bytes:
    """The figure as `png`, `pdf` or `svg`, in full colour. It holds no date, so equal figures give equal files."""
    file, undated = io.BytesIO(), {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
    figure.savefig(file, format=kind, metadata=undated.get(kind))
    return file.getvalue()
