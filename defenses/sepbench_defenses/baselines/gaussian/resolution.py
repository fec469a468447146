"""A sharp test for the ideal smoothed classifier's answer, for inputs on which PREDICT abstains. This project's own.

For opposite samples x ± z, let D be the votes for class c less those for class r, halved. Its mean is p_c − p_r. Class
c is answered once the betting test shows that mean to be positive against every r. A wrong answer must have beaten the
true class, so δ = α / (number of other answers) serves.

Where the base model is nearly linear, opposite samples nearly always cancel, and the few that do not all point one
way. The test then tells a lead of order 1/n, where independent samples tell one of order 1/√n.
"""

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian import betting
from sepbench_defenses.baselines.gaussian.noise import Bank

FIRST_LOOK = 256
HOPE = 1.5
"""Sampling stops where a lead this many standard errors above the one seen would still not decide in time."""
VOTES_KEPT = 2**22
FIRST_GLANCE = 8
SURE = 2.5
"""A glance ends at a lead of this many standard errors."""


def may_err(bank: Bank, x: Tensor, y: Tensor, pairs: int) -> Tensor:
    """(n,) false where a glance at up to `pairs` pairs shows `y` well ahead.

    It proves nothing, and so needs far fewer samples than to show that y wins.
    """
    voter, rows, own = bank.voter, torch.arange(len(x), device=x.device), y[:, None] - sepbench.ABSTAIN
    h, kept, votes, done = voter.head(x), torch.ones_like(y, dtype=torch.bool), rows.new_empty(2, len(x), 0), 0
    while len(rows) and done < pairs:
        stop = min(pairs, max(FIRST_GLANCE, 2 * done))
        votes, done = torch.cat([votes, _opposite_votes(bank, h[rows], done, stop)], 2), stop
        flat = votes.transpose(0, 1).flatten(1)
        tally = flat.new_zeros(len(rows), voter.base.classes + 1).scatter_add_(1, flat, torch.ones_like(flat))
        rival = tally.scatter(1, own[rows], -1).argmax(1, keepdim=True)
        gains = ((votes == rival).float() - (votes == own[rows]).float()).mean(0)
        lead, error = gains.sum(1), (done * gains.var(1, correction=0) + 1).sqrt()
        kept[rows] = lead > -SURE * error
        going = lead.abs() < SURE * error
        rows, votes = rows[going], votes[:, going]
    return kept


def resolve(bank: Bank, x: Tensor, pairs: int, alpha: float) -> Tensor:
    """(n,) labels, each wrong with chance at most `alpha`, or `ABSTAIN` where up to `pairs` pairs do not tell."""
    parts = x.split(max(1, VOTES_KEPT // (2 * pairs)))
    return torch.cat([_resolve(bank, bank.voter.head(part), pairs, alpha) for part in parts]) + sepbench.ABSTAIN


def _resolve(bank: Bank, h: Tensor, pairs: int, alpha: float) -> Tensor:
    """Answers are numbered from 0, which is the base model's own abstention."""
    voter, rows = bank.voter, torch.arange(len(h), device=h.device)
    delta = alpha / voter.base.classes
    answers, votes, done = torch.zeros_like(rows), rows.new_empty(2, len(h), 0), 0
    while len(rows) and done < pairs:
        stop = min(pairs, max(FIRST_LOOK, 2 * done))
        votes, done = torch.cat([votes, _opposite_votes(bank, h[rows], done, stop)], 2), stop
        leader, counts = _differences(votes, voter.base.classes + 1)
        values = counts.new_tensor([1, 0.5, -0.5, -1])
        beaten = betting.is_positive(counts, values, delta).scatter(1, leader, True)
        hopeful = betting.is_worth_going_on(counts, values, delta, pairs / done, HOPE)
        decided = beaten.all(1)
        answers[rows[decided]] = leader[decided, 0]
        going = ~decided & (beaten | hopeful).all(1)
        rows, votes = rows[going], votes[:, going]
    return answers


def _opposite_votes(bank: Bank, h: Tensor, start: int, stop: int) -> Tensor:
    """(2, n, pairs)"""
    blocks = bank.blocks(start, stop)
    return torch.cat(
        [torch.stack([bank.voter.ballots(h, block), bank.voter.ballots(h, -block)]) for block in blocks], 2
    )


def _differences(votes: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For `votes` (2, n, pairs), the leader (n, 1), and how often D against each answer is 1, ½, −½ and −1."""

    def count(answers: Tensor, where: Tensor) -> Tensor:
        tally = answers.new_zeros(len(answers), width, dtype=torch.float64)
        return tally.scatter_add_(1, answers, where.double())

    first, second = votes
    alike = first == second
    both, once = count(first, alike), count(first, ~alike) + count(second, ~alike)
    leader = (2 * both + once).argmax(1, keepdim=True)
    split = count(first, ~alike & (second == leader)) + count(second, ~alike & (first == leader))
    wins = both.gather(1, leader).expand_as(both), once.gather(1, leader) - split
    return leader, torch.stack([*wins, once - split, both], 2)
