"""A tighter certificate for the kernel vote at each ε, with a candidate where it fails. This project's own.

Let a site z have the log weight a_z at x. For any distribution q over the right class's sites, with mean μ and entropy
H, that class's log weight after a step δ is at least q·a + H + 2δ·μ/σ (Gibbs's inequality). A rival class therefore
loses while Σ exp(a_z + 2h(z − μ)/σ) < exp(q·a + H), where h(v) is the greatest δ·v in the ball and the box.
`Kernel.radius` takes for q the weights at x. Here q is tilted toward the sites that will be nearest after the attack.

That sum lets each rival site have its own worst step. Where many sites share the weight, a second bound does better:
one step toward their mean, and an allowance for their spread about it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.kernel.vote import BLOCK, Kernel
from sepbench_defenses.bracket import Bracket
from sepbench_verifiers.problems.norms import L1, L2, LINF

STEPS = 8
HEAVIEST = 16
"""So many rival sites get the exact h. The others get the dual norm, which ignores the ranges."""
MAX_PRODUCTS = 2**22
"""For the second moments of one rival class around one point."""
HOPELESS = 0.4
"""A point whose plain radius is below this share of ε is not tried."""


def tilt(kernel: Kernel, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Bracket:
    """The plain radius, raised to each ε of the threat that a tilted bound proves; and errors met on the way."""
    labels, radii = list(kernel.spans), kernel.radii(x, y, threat.norm)
    found = Bracket(radii.amin(1).clamp(max=threat.reach), Bracket.empty(x).candidate)
    size = max(1, 4 * BLOCK // max(len(kernel.sites), HEAVIEST * x.shape[1]))
    for eps in filter(None, threat.eps):
        failed = ~found.candidate[:, 0].isnan() | (found.radius < HOPELESS * eps) | (found.radius == 0)
        points, places = ((radii <= eps) & ~failed[:, None]).nonzero().T
        pairs = y[points] * len(labels) + places
        for pair in pairs.unique().tolist():
            label, rival, rows = pair // len(labels), labels[pair % len(labels)], points[pairs == pair]
            for part in filter(len, rows[~failed[rows]].split(size)):
                safe, step = _contest(kernel, x[part].double(), label, rival, eps, threat.norm)
                part, step = part[~safe], step[~safe]
                tried = sepbench.shrink(x[part], x[part] + step, eps, threat.norm, kernel.box)
                wrong = kernel(tried) != label
                failed[part], found.candidate[part[wrong]] = True, tried[wrong]
        found.radius[~failed] = found.radius[~failed].clamp(min=eps)
    return found


def _contest(kernel: Kernel, x: Tensor, label: int, rival: int, eps: float, norm: float) -> tuple[Tensor, Tensor]:
    """Whether `rival` loses to `label` all around each point, and a step (n, d) at which it does well."""
    centred, rate = x - kernel.origin, 2 / kernel.sigma
    exponents = kernel.exponents(centred)
    own, theirs = (exponents[:, kernel.spans[each]] for each in (label, rival))
    own_sites, their_sites = (kernel.sites[kernel.spans[each]] for each in (label, rival))
    margin = 8 * kernel.rounding(centred.abs() + eps, torch.float64)
    safe, mixed, step = torch.zeros_like(margin, dtype=torch.bool), torch.zeros_like(x), torch.zeros_like(x)
    middle, weight = _as_one_site(kernel, theirs, their_sites, eps, norm)
    for turn in range(STEPS):
        log_q = (own + rate * mixed @ own_sites.T).log_softmax(1)
        mean, least = log_q.exp() @ own_sites, (log_q.exp() * (own - log_q)).sum(1)
        terms = theirs + rate * eps * kernel.apart(mean, their_sites, norm)
        heaviest = terms.topk(min(HEAVIEST, len(their_sites))).indices
        toward = their_sites[heaviest] - mean[:, None]
        steps = sepbench.steepest(x[:, None], toward, eps, norm, kernel.box)
        exact = theirs.gather(1, heaviest) + rate * (toward * steps).sum(2) * (1 + 1e-9)
        together = weight + rate * ((middle - mean) * sepbench.steepest(x, middle - mean, eps, norm, kernel.box)).sum(
            1
        ) * (1 + 1e-9)
        safe |= terms.scatter(1, heaviest, exact).logsumexp(1).fmin(together) < least - margin
        shares = exact.softmax(1)[:, :, None]
        mixed, step = mixed.lerp((shares * steps).sum(1), 2 / (turn + 3)), step + (turn + 1) * (shares * toward).sum(1)
        if safe.all():
            break
    return safe, sepbench.steepest(x, step, eps, norm, kernel.box)


def _as_one_site(kernel: Kernel, exponents: Tensor, sites: Tensor, eps: float, norm: float) -> tuple[Tensor, Tensor]:
    """The place (n, d) and log weight (n,) of one site that outweighs all `sites` together after any step.

    About their weighted mean, a step multiplies a site's weight by exp(t) ≤ 1 + t + t²(exp(T) − 1 − T)/T², where
    t ≤ T, as in Bennett's inequality. The terms in t cancel, and those in t² are a quadratic form in the step.
    """
    shares, total, (m, d) = exponents.softmax(1), exponents.logsumexp(1), sites.shape
    middle, reach = shares @ sites, 2 * eps / kernel.sigma
    if m * d * d > MAX_PRODUCTS:
        return middle, total + math.inf
    most = (reach * kernel.apart(middle, sites, norm)).clamp(min=1e-3)
    # In logarithms, since a share that underflows may belong to a site whose factor overflows.
    factors = exponents.log_softmax(1) + most + (-(-most).expm1() - most * (-most).exp()).log() - 2 * most.log()
    top = factors.amax(1, keepdim=True)
    spread = torch.empty_like(total)
    for rows in torch.arange(len(total), device=total.device).split(max(1, 4 * BLOCK // (max(m, d) * d))):
        offsets = kernel.movable(sites - middle[rows, None]) * ((factors - top)[rows, :, None] / 2).exp()
        moments = offsets.mT @ offsets
        spread[rows] = _LARGEST_FORM[norm](moments)
    excess = top[:, 0] + (reach**2 * (spread * (1 + 1e-6)).clamp(min=1e-250)).log()
    return middle, total + excess.logaddexp(torch.zeros_like(excess))


def _on_cube(moments: Tensor) -> Tensor:
    return torch.minimum(moments.shape[1] * torch.linalg.eigvalsh(moments)[:, -1], moments.abs().sum((1, 2)))


_LARGEST_FORM: dict[float, Callable[[Tensor], Tensor]] = {
    L1: lambda moments: moments.diagonal(dim1=1, dim2=2).amax(1),
    L2: lambda moments: torch.linalg.eigvalsh(moments)[:, -1],
    LINF: _on_cube,
}
"""A bound on δᵀMδ over the unit ball, for each of some matrices M (n, d, d) that are positive semidefinite."""
