"""The five decorators. Each marks a factory: one positional argument, then keyword-only parameters."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from sepbench.contracts.errors import PluginError

Kind: TypeAlias = Literal["defense", "attack", "dataset", "model", "verifier"]
KINDS: tuple[Kind, ...] = ("defense", "attack", "dataset", "model", "verifier")
NAME = re.compile(r"[^\s:,]([^:,\n\r]*[^\s:,])?")
"""Names must fit in a spec."""

Factory = TypeVar("Factory", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Plugin:
    """A factory under its public name. The decorators describe the other fields."""

    kind: Kind
    name: str
    factory: Callable[..., Any]
    check: Callable[..., None] | None = None
    standalone: bool = False
    oblivious: bool = False
    suffixes: tuple[str, ...] = ()
    version: str = ""
    library: str = ""
    default: bool = False
    robust: Callable[..., tuple[str, str] | None] | None = None

    @property
    def description(self) -> str:
        """The first paragraph of the factory's docstring."""
        return " ".join((inspect.getdoc(self.factory) or "").split("\n\n")[0].split())


declared: list[Plugin] = []
"""Every decorated factory of this process. A `Registry` picks the ones from the modules that it loaded."""


def defense(
    name: str, *, check: Callable[..., None] | None = None, default: bool = False
) -> Callable[[Factory], Factory]:
    """Register `factory(setting: Setting, **params) -> Classifier`.

    `check(threat, dimension, **params)` runs before any training, and refuses by raising `InputError`.
    Of sepbench's own defenses, attacks and verifiers, one each is the `default`: it runs where none is named.
    """
    return _declare("defense", name, check=check, default=default)


def attack(
    name: str,
    *,
    standalone: bool = False,
    oblivious: bool = False,
    version: str = "",
    library: str = "",
    default: bool = False,
) -> Callable[[Factory], Factory]:
    """Register `factory(setting: Setting, **params) -> Attack | Step | Method | Cascade | Oblivious`.

    The attacks named in one experiment share a row, which counts the worst case per point. A `standalone`
    one gets a row of its own; so does an `oblivious` one, whose factory returns an `Oblivious`. Each row keeps
    the `version`, and rows of different versions never share a rank by attack. The leaderboard also shows
    the best of the attacks that come from one `library`.
    """
    alone = standalone or oblivious
    return _declare(
        "attack", name, standalone=alone, oblivious=oblivious, version=str(version), library=library, default=default
    )


def verifier(name: str, *, default: bool = False) -> Callable[[Factory], Factory]:
    """Register `factory(setting: Setting, **params) -> Stage | Method | Sequence[Method]`.

    A bare `Stage` runs after the attacks, on the points that they left undecided.
    """
    return _declare("verifier", name, default=default)


def dataset(name: str, *, suffixes: tuple[str, ...] = ()) -> Callable[[Factory], Factory]:
    """Register `factory(generator: torch.Generator, **params) -> Task`.

    A file whose name ends in one of `suffixes` can stand as the spec, and arrives as the parameter `path`.
    """
    return _declare("dataset", name, suffixes=suffixes)


def model(
    name: str,
    *,
    suffixes: tuple[str, ...] = (),
    check: Callable[..., None] | None = None,
    robust: Callable[..., tuple[str, str] | None] | None = None,
) -> Callable[[Factory], Factory]:
    """Register `factory(training: Training, **params) -> nn.Module | Classifier`.

    A module maps (n, d) inputs to (n, classes) scores. `suffixes` are as for datasets.
    `check(task, **params)` runs before any training, and refuses by raising `InputError`.
    `robust(**params)` gives a title and a description for the model's own row, if it is trained to be robust.
    """
    return _declare("model", name, suffixes=suffixes, check=check, robust=robust)


def _declare(kind: Kind, name: str, **options: Any) -> Callable[[Factory], Factory]:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise PluginError(f'a {kind} needs a name without ":" or ",", as in @sepbench.{kind}("my-{kind}").')

    def decorate(factory: Factory) -> Factory:
        kinds = [parameter.kind for parameter in inspect.signature(factory).parameters.values()]
        if (
            not kinds
            or kinds[0] > inspect.Parameter.POSITIONAL_OR_KEYWORD
            or (set(kinds[1:]) - {inspect.Parameter.KEYWORD_ONLY})
        ):
            raise PluginError(f"{kind} {name!r} must take one positional argument, then `*` and its parameters.")
        declared.append(Plugin(kind, name, factory, **options))
        return factory

    return decorate
