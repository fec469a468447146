"""The label-aware protocol: one fixed classifier, certified first and then attacked."""

from sepbench.contracts.adversary import Cascade, Target
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split
from sepbench.scoring.cascade import counts_by_level, run_cascade
from sepbench.scoring.certificates import prove
from sepbench.scoring.diagnostics import attack_flags
from sepbench.scoring.findings import Findings
from sepbench.scoring.floor import conflicting_rows, implied
from sepbench.scoring.judge import Judge
from sepbench.scoring.ledger import Ledger


def face_strong(cascade: Cascade, judge: Judge, setting: Setting, points: Split, seed: int) -> Findings:
    threat = setting.threat
    clean = judge.labels(points.x)
    correct = clean == points.y
    proof = prove(judge.classifier, points, correct, threat)
    ledger = Ledger(judge, points, correct, proof, threat, setting.box)
    target = Target(judge.classifier, setting, Split(points.x.clone(), points.y.clone()))
    campaign = run_cascade(cascade, ledger, target, seed)
    rows = ledger.confirm()
    for level, eps in enumerate(threat.eps):
        pairs = conflicting_rows(points, ledger.certified[level], eps, threat.norm)
        if len(pairs):
            a, b = pairs[0].tolist()
            evidence = f"it certified points {a} and {b} at eps={eps:g}, but they conflict at their midpoint"
            ledger.refute(pairs.flatten(), evidence)
    if any(ledger.undecided(level).any() for level in range(ledger.never)):
        ledger.flags.update(attack_flags(campaign, ledger, target))
    arrays = {
        "clean": clean,
        "witness": ledger.witness[rows],
        "witness_point": rows,
        "witness_level": ledger.level[rows],
        "witness_step": ledger.finder[rows],
    }
    if proof is not None:
        arrays |= {"radius": ledger.radius, "certified": ledger.certified}
    return Findings(
        arrays,
        campaign.reports,
        sample=campaign.alone.shape[1],
        together=counts_by_level(campaign.alone.amin(0), ledger.never),
        implied=tuple(implied(points, ledger.level <= i, eps, threat.norm) for i, eps in enumerate(threat.eps)),
        alpha=ledger.alpha,
        flags=frozenset(ledger.flags),
    )
