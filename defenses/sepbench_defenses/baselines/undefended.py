"""The base model with no defense, and whatever can be proven about it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

import sepbench
from sepbench_defenses.baselines.findings import Findings, Searcher
from sepbench_defenses.baselines.network import Network, read_network
from sepbench_defenses.baselines.propagation import bound_network, search_linear
from sepbench_defenses.baselines.splitting import MAX_DIMENSION, split_and_bound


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

    A linear model gets an exact certificate and a ReLU network a sound one. Any other model keeps the
    certificate and the candidates that it offers itself.
    """
    base, source = setting.base, setting.base.source
    network = read_network(source, setting.train.x[:1]) if isinstance(source, nn.Module) else None
    if network is None:
        certify = source.certify if isinstance(source, sepbench.Certifier) else None
        candidates = source.candidates if isinstance(source, sepbench.Searchable) else None
        return Undefended(base, base.logits, certify, candidates)
    if network.is_linear:
        searcher = Searcher(partial(search_linear, network, setting.box))
    else:
        searcher = Searcher(partial(_search_relu, network, setting))
    searches = network.is_linear or setting.dimension <= MAX_DIMENSION
    return Undefended(base, base.logits, searcher.certify, searcher.candidates if searches else None)


def _search_relu(
    network: Network, setting: sepbench.Setting, x: Tensor, y: Tensor, threat: sepbench.Threat
) -> Findings:
    return split_and_bound(partial(bound_network, network), setting.base, x, y, threat, setting.box, Findings.empty(x))
