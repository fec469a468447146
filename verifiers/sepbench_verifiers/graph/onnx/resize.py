"""ONNX's Resize, as a choice of entries or a matrix along each axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sepbench_verifiers.graph.onnx.refusal import only
from sepbench_verifiers.graph.onnx.shapes import Axes, picked
from sepbench_verifiers.graph.onnx.windows import along

SOURCES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
}
"""Where in the old axis each new entry lies."""
NEAREST: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def resize(
    x: Tensor,
    *,
    opset: int,
    scales: Sequence[float] = (),
    sizes: Axes = (),
    axes: Axes = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    roi: Sequence[float] = (),
    extrapolation_value: float = 0.0,
) -> Tensor:
    """`roi` and `extrapolation_value` matter only to `tf_crop_and_resize`, which is refused."""
    only("mode", mode, "nearest", "linear", "cubic")
    only("coordinate_transformation_mode", coordinate_transformation_mode, *SOURCES)
    only("nearest_mode", nearest_mode, *NEAREST)
    only("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    if opset < 11:
        only("shrinking before opset 11", min(scales) < 1, False)
        coordinate_transformation_mode, nearest_mode = "asymmetric", "floor"
    for place, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        # In float32, as onnxruntime has it: that decides which of two entries is the nearest.
        scale = np.float32(sizes[place] / old if sizes else scales[place])
        new = sizes[place] if sizes else int(np.float32(old) * scale)
        if scale == 1:
            continue
        if coordinate_transformation_mode == "align_corners":  # The standard and onnxruntime differ on this.
            only("align_corners with a side that is not whole", abs(old * float(scale) - new) > 1e-4, False)
        at = SOURCES[coordinate_transformation_mode](np.arange(new, dtype=np.float32), scale, old, new)
        if mode == "nearest":
            x = picked(x, axis, NEAREST[nearest_mode](at).clip(0, old - 1))
        else:
            stretch = min(float(scale), 1) if antialias else 1
            a = cubic_coeff_a if mode == "cubic" else None
            x = along(x, axis, _weights(at.astype(np.float64), old, stretch, a, outside=not exclude_outside))
    return x


def _weights(at: NDArray[Any], old: int, stretch: float, a: float | None, *, outside: bool) -> NDArray[Any]:
    """(new, old): a triangle, or Keys' cubic with the coefficient `a`. The edge's entry stands for those `outside`."""
    margin = int(2 / stretch) + 2 if outside else 0
    places = np.arange(-margin, old + margin)
    t = np.abs(at[:, None] - places) * stretch
    if a is None:
        weights = (1 - t).clip(min=0)
    else:
        weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4) * (t < 2))
    folded: NDArray[Any] = weights @ (places.clip(0, old - 1)[:, None] == np.arange(old))
    return folded / folded.sum(1, keepdims=True)  # type: ignore[no-any-return]
