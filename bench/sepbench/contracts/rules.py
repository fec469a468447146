"""What a threat model says beyond its norm, its ε and the box: units, whole numbers, one-way features and a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepbench.contracts.errors import InputError, suggest


@dataclass(frozen=True, repr=False)
class Rules:
    """Features go by their places in a flat input. The default is the plain ball. `Moves` applies them to points."""

    unit: tuple[float, ...] = ()
    """For each feature, how far ε = 1 moves it in the user's units. Without them, it is 1 in the features' own."""
    percent: tuple[int, ...] = ()
    """The features whose `unit` is a percentage of the point's value."""
    whole: tuple[int, ...] = ()
    """The features that a witness keeps whole."""
    integers: tuple[int, ...] = ()
    """Those of `whole` that a proof may take to be whole. At the others it must cover fractions too."""
    reals: tuple[int, ...] = ()
    """The features that were declared to take any value."""
    increase: tuple[int, ...] = ()
    decrease: tuple[int, ...] = ()
    target_name: str | None = None
    target: int | None = None
    """The only answer that counts as the attacker's success: the place of `target_name` among the classes."""
    own_boxes: bool = False
    """Whether each test point has a box of its own, in `Split.bounds`."""
    shift: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    """With `shift`: a value in the user's units is feature·spread + shift. Empty if the two are the same."""

    @cached_property
    def plain(self) -> bool:
        """Whether the threat is a ball within the box, and any error counts."""
        shaped = self.unit or self.whole or self.increase or self.decrease or self.own_boxes
        return not shaped and self.target_name is None

    @cached_property
    def for_witnesses(self) -> "Rules":
        """The narrower reading, in which every feature that looks whole is whole."""
        return self if self.integers == self.whole else replace(self, integers=self.whole)

    @property
    def for_proofs(self) -> "Rules":
        """The wider reading, in which only the features that were declared whole are whole."""
        return replace(self, whole=self.integers)

    def among(self, class_names: Sequence[str]) -> "Rules":
        """With `target` found among the classes that the model answers with."""
        if self.target_name is None:
            return self
        names = [_canonical(name) for name in class_names]
        if _canonical(self.target_name) not in names:
            raise InputError(f"target: there is no class {self.target_name!r}. {suggest(self.target_name, names)}")
        return replace(self, target=names.index(_canonical(self.target_name)))

    def values(self, name: str, like: Tensor) -> Tensor:
        """(d,) float64 on the device of `like`: the field `unit`, `shift` or `spread`, or its neutral value."""
        if not (given := getattr(self, name)):
            return like.new_full(like.shape[-1:], float(name != "shift"), dtype=torch.float64)
        if (name, like.device) not in self._tensors:
            self._tensors[name, like.device] = torch.tensor(given, dtype=torch.float64, device=like.device)
        return self._tensors[name, like.device]

    def mask(self, name: str, like: Tensor) -> Tensor:
        """(d,) bool on the device of `like`: the features that the field `name` lists."""
        none = like.new_zeros(like.shape[-1], dtype=torch.bool)
        if not (places := getattr(self, name)):
            return none
        if (name, like.device) not in self._tensors:
            self._tensors[name, like.device] = none.index_fill_(0, torch.tensor(places, device=like.device), True)
        return self._tensors[name, like.device]

    @cached_property
    def _tensors(self) -> dict[tuple[str, torch.device], Tensor]:
        return {}


PLAIN = Rules()


def _canonical(name: str) -> str:
    """The label 1.0 is the label 1."""
    return name.removesuffix(".0") if name.removeprefix("-").removesuffix(".0").isdecimal() else name
