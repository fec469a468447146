"""How much the harness takes on at once, by counted work and never by the clock."""

from sepbench.contracts.setting import Setting

_CHUNK = 2**23
"""Input values that are worked on together."""
_CHECKS = 2e9
"""Operations that one pass over the points of a check may cost."""


def chunks(n: int, dimension: int) -> list[slice]:
    """Consecutive rows, as many as keep a stage's memory bounded."""
    size = max(8, _CHUNK // dimension)
    return [slice(start, min(n, start + size)) for start in range(0, n, size)]


def affordable(points: int, setting: Setting) -> int:
    """How many of `points` a check can be given. On a costly model that is fewer, down to none."""
    return points if setting.base.cost * points <= _CHECKS else int(_CHECKS / setting.base.cost)
