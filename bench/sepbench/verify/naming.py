"""Checks that a row is named after what made it, and says what its defense is like."""

from collections.abc import Iterator, Sequence

from sepbench.contracts.protocols import Tuned
from sepbench.contracts.task import Task
from sepbench.plugins.specs import Bound, format_params
from sepbench.results import flags
from sepbench.results.header import About, Header, Job, Score, shortened
from sepbench.results.migration import Rules, rules_of
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.identity import identify, version_of
from sepbench.scoring.recording import spec_of


def misnamed(header: Header, defense: Bound, attacks: Sequence[Bound] | None, *, current: bool) -> Iterator[str]:
    """`attacks` is None where their code is not at hand. Since an older release, plugins may have gained parameters."""
    job, who = header.job, header.job.identity
    named = (str(spec_of(job.dataset)), str(spec_of(job.model)), defense.label, defense.plugin.name)
    if named != (who.dataset, who.model, who.label, who.defense):
        yield "its row names another dataset, model or defense than it was made with"
    stated, actual = (set(filter(None, params.split(","))) for params in (who.params, defense.params))
    given = {item for item in actual if item.partition("=")[0] in job.defense.params}
    if not (stated == actual if current else given <= stated <= actual):
        yield f"its row has the parameters {who.params!r}, but it was made with {defense.params!r}"
    if who.verifier != ("+".join(str(spec_of(verifier)) for verifier in job.verifiers) or "none"):
        yield "its row names another verifier than it was made with"
    if (who.adversary, who.adversary_params, who.oblivious) != _adversary(job, defense, attacks):
        yield "its row names another adversary than it was made with"
    if header.origin.version != (release := rules_of(header).release):
        yield f"it is said to come from release {header.origin.version}, but has the format of {release}"
    elif current and attacks and job.adversary_version != version_of(attacks):
        yield f"its adversary has version {version_of(attacks)!r}, not {job.adversary_version!r}"


def misdescribed(
    about: About, score: Score, task: Task, contestant: Contestant, rules: Rules, *, current: bool
) -> Iterator[str]:
    """What `contestant` has shown of itself, against what the record says."""
    judge, classifier = contestant.judge, contestant.classifier
    data = (about.dimension, about.units) == (task.dimension, task.units) or not rules.described
    names = (about.classes, about.class_names) == (task.classes, tuple(map(shortened, task.class_names)))
    if not (data and (names or not current)):
        yield "it describes other data than it was made with"
    if current and about.reading != shortened(contestant.setting.base.adapted.reading):
        yield "it says that its model was read in another way"
    for flag in sorted(flags.AGAINST_PROOF & contestant.flags - set(score.flags)):
        yield f"it lacks the flag {flag}: {flags.MEANINGS[flag]}"
    if not rules.described:
        return
    for flag in sorted({*(contestant.model or contestant.setting.base).adapted.flags} - set(score.flags)):
        yield f"it lacks the flag {flag}"
    fixed, random = not contestant.setting.threat.oblivious, "undeclared-randomness" in score.flags
    agree = random != (score.repeatable or score.sampled) and bool(score.draws) == (fixed and random)
    if score.sampled != judge.sampled or not agree:
        yield "it counts abstentions or random answers by the wrong rule"
    chosen = format_params(classifier.chosen()) if isinstance(classifier, Tuned) else ""
    if chosen != score.chosen if current else not set(filter(None, chosen.split(","))) <= set(score.chosen.split(",")):
        yield f"the defense chooses {chosen!r}, not {score.chosen!r}"


def _adversary(job: Job, defense: Bound, attacks: Sequence[Bound] | None) -> tuple[str, str, bool]:
    who = job.identity
    if attacks:
        derived = identify(who.dataset, who.model, defense, attacks, 2, who.seed)
        return derived.adversary, derived.adversary_params, derived.oblivious
    params = [format_params(attack.params) for attack in job.attacks]
    joined = who.adversary_params if who.oblivious else ";".join(params) if any(params) else ""
    return "+".join(attack.name for attack in job.attacks) or "none", joined, who.oblivious
