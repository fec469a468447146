"""A planar classifier's decisions and cells on a grid, stored so that plots need no plugin code."""

import numpy as np
import torch

from sepbench.contracts.protocols import Partitioned
from sepbench.contracts.target import Target
from sepbench.results.archive import Arrays

SIDE = 160


def picture(target: Target, margin: float) -> Arrays:
    x = target.points.x
    low, high = x.amin(0).double(), x.amax(0).double()
    pad = 0.05 * (high - low).max() + margin
    low, high = low - pad, high + pad
    steps = (torch.arange(SIDE, device=x.device) + 0.5) / SIDE
    grid = (low + torch.cartesian_prod(steps, steps).flip(1) * (high - low)).float()
    arrays = {
        "picture_extent": torch.stack([low, high], 1).flatten().cpu().numpy(),
        "picture_x": x.cpu().numpy(),
        "picture_labels": target(grid).view(SIDE, SIDE).cpu().numpy().astype(np.int16),
    }
    if isinstance(target.classifier, Partitioned):
        cells = target.classifier.cells(grid)
        numbered = cells.unique(return_inverse=True)[1].where(cells != -1, -1)
        arrays["picture_cells"] = numbered.view(SIDE, SIDE).cpu().numpy().astype(np.int16)
    return arrays
