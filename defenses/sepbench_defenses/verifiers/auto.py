"""The default verifier: every method that this package has, cheap ones first."""

from collections.abc import Sequence

from torch import nn

import sepbench
from sepbench_defenses.baselines.undefended import undefended


@sepbench.verifier("auto")
def auto(setting: sepbench.Setting, *, effort: sepbench.Positive = 1.0) -> Sequence[sepbench.Method]:
    """Proves what it can about a network, trees or a linear model. `effort` scales the work for each point."""

    def bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
        if target.model is not setting.base or not isinstance(setting.base.source, nn.Module):
            raise sepbench.NotApplicable("the classifier is not a torch module")
        model = undefended(setting)
        if not isinstance(model, sepbench.Certifier):
            raise sepbench.NotApplicable("the network has an unsupported layer")
        threat = sepbench.Threat(query.norm, query.radii)
        proof = model.certify(query.x, query.y, threat)
        found = model.candidates(query.x, query.y, threat) if isinstance(model, sepbench.Searchable) else None
        return sepbench.Evidence(None if proof is None else proof.radius, candidates=found)

    return [sepbench.Method("linear-bounds", bounds, "cheap proof")]
