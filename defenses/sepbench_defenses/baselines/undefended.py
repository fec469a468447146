"""The base model with no defense, and whatever can be proven about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.bracket import Bracket, Searched
from sepbench_defenses.verifiers.graph.capture import EXAMPLES, capture
from sepbench_defenses.verifiers.linear.network import SECOND, Network
from sepbench_defenses.verifiers.linear.proof import linear_bounds
from sepbench_defenses.verifiers.linear.splitting import can_split
from sepbench_defenses.verifiers.search.proof import give_up, search_network

WORK = SECOND / 2
"""For one point at one ε."""


@dataclass(frozen=True)
class Undefended:
    """`base` itself. A method that is None is a protocol that is not offered."""

    base: sepbench.Model
    logits: sepbench.Logits | None
    certify: Callable[[Tensor, Tensor, sepbench.Threat], sepbench.Certificate | None] | None
    candidates: Callable[[Tensor, Tensor, sepbench.Threat], Tensor] | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x)


@sepbench.defense("undefended")
def undefended(setting: sepbench.Setting) -> sepbench.Classifier:
    """The base model as it is.

    The verifier proves what it can about it. Called by hand, `certify` gives a linear model an exact certificate
    and a network a sound one, and any other model keeps the certificate and the candidates that it offers itself.
    """
    base, source = setting.base, setting.base.source
    network = _read(source, setting) if isinstance(source, nn.Module) else None
    if network is None:
        certify = source.certify if isinstance(source, sepbench.Certifier) else None
        candidates = source.candidates if isinstance(source, sepbench.Searchable) else None
        return Undefended(base, base.logits, certify, candidates)
    searched = Searched(partial(_search, network, setting))
    if network.graph.is_linear or can_split(setting.dimension, setting.box):
        return Undefended(base, base.logits, searched.certify, searched.candidates)
    candidates = source.candidates if isinstance(source, sepbench.Searchable) else None
    return Undefended(base, base.logits, searched.certify, candidates)


def _read(module: nn.Module, setting: sepbench.Setting) -> Network | None:
    x = setting.train.x[:EXAMPLES]
    if not len(x):
        x = torch.rand(EXAMPLES, setting.dimension, generator=torch.Generator().manual_seed(0)).to(x.device)
    try:
        network = Network.of(capture(module, x), x.device)
    except sepbench.NotApplicable:
        return None
    return network if network.least_work <= WORK else None


def _search(network: Network, setting: sepbench.Setting, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Bracket:
    known, radii = Bracket.empty(x), tuple(filter(None, threat.eps))
    if not radii:
        return known
    query = sepbench.Query(x, y, threat.norm, setting.box, known.radius, known.radius + math.inf, radii, WORK)
    found = linear_bounds(network, setting.base, query)
    assert found.radius is not None and found.candidates is not None
    radius = found.radius
    if network.is_piecewise_linear and not can_split(setting.dimension, setting.box):
        upper = sepbench.distance(x, found.candidates, threat.norm).nan_to_num(math.inf)
        optimised = search_network(network, setting.base, replace(query, lower=radius, upper=upper), give_up)
        assert optimised.radius is not None
        radius = optimised.radius
    return Bracket(radius, found.candidates)
