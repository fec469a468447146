"""Outward rounding, by one rule: a computed sum is moved outward by `SLACK` times the sum of its terms' sizes.

In float64, a sum of n products is off by about n·2⁻⁵³ of that, in any order (Higham 2002, §3.1). No number here goes
through more than `MAX_TERMS` operations, so `SLACK` covers it eight times over. Underflow loses under 10⁻³⁰⁰ at each
operation and no value may pass `LARGEST`, so `TINY` covers all of that. An overflow rejects the proof.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SLACK = 2.0**-30
MAX_TERMS = 2**20
TINY = 1e-150
LARGEST = 1e50


def dot(a: Array, b: Array) -> Array:
    """Of matching columns. `b` may have just one."""
    return b[:, 0] @ a if b.shape[1] == 1 else np.einsum("ij,ij->j", a, b)
