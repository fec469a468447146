"""The base model with no defense."""

from dataclasses import dataclass

from torch import Tensor

import sepbench


@dataclass(frozen=True)
class Undefended:
    base: sepbench.Model

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x)


@dataclass(frozen=True)
class UndefendedWithLogits(Undefended):
    def logits(self, x: Tensor) -> Tensor:
        assert self.base.logits is not None
        return self.base.logits(x)


@sepbench.defense("undefended")
def undefended(setting: sepbench.Setting) -> sepbench.Classifier:
    """The base model as it is."""
    return (Undefended if setting.base.logits is None else UndefendedWithLogits)(setting.base)
