"""Takes entries of an image back to the input, each on the patch that it depends on and no more.

The functions are those of `backward.pull`, where a block has one support that holds the patches of all its entries.
Here each group has its own, so supports are (entries, g), as in `pick`.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Crossing, Pulled, pick
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.work import block
from sepbench_verifiers.operators.planes import dot


def patch_blocks(network: Network, at: int, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The `chosen` (size, n) entries of a node: entries (g, k), each row at one pixel, and their regions (g,).

    Rows of like length share a block, and a short one repeats its last entry.
    """
    pixels, most = network.pixels[at], 2 * block(chosen.device) // network.patch_sizes[at]
    by_pixel = chosen.reshape(-1, pixels, chosen.shape[1]).permute(2, 1, 0).flatten(0, 1)
    counts, channel = by_pixel.sum(1), by_pixel.nonzero()[:, 1]
    stop, (ranked, order) = counts.cumsum(0), counts.sort(descending=True, stable=True)
    done, lengths = 0, ranked[ranked > 0].tolist()
    while done < len(lengths):
        rows = order[done : min(len(lengths), done + max(1, most // lengths[done]))]
        places = (stop - counts)[rows, None] + torch.arange(lengths[done], device=chosen.device)
        yield channel[places.minimum(stop[rows, None] - 1)] * pixels + rows[:, None] % pixels, rows // pixels
        done += len(rows)


def pull_patches(
    network: Network,
    start: int,
    entry: Tensor,
    sign: float,
    cross: Crossing,
    rounding: Mapping[int, Tensor],
    owner: Tensor,
) -> Pulled:
    """Write `sign` times each `entry` of one of the `patch_blocks` in terms of the input."""
    *path, (_, last) = network.patches(start, entry[:, 0] % network.pixels[start]).items()
    constant, error = entry.new_zeros(2, *entry.shape, dtype=torch.float64)
    columns = constant.new_zeros(path[0][1].size, *entry.T.shape)
    columns = columns.scatter_(0, entry.T[None] // network.pixels[start], sign).mT
    for at, patches in path:
        support = patches.positions
        if affine := network.nodes[at].operator.affine:
            constant += dot(columns, pick(affine.bias[:, None], support, owner))
            if at in rounding:
                error += dot(columns.abs(), pick(rounding[at], support, owner))
            columns = affine.maps[0].pull_patches(columns.mT, patches).mT
        else:
            ((columns, _),), added = cross(at, columns, support)
            constant += added
    return Pulled(columns, last.positions, constant, error)
