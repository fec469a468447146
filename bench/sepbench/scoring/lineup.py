"""Builds a row's adversary from the attack plugins that it names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from sepbench.contracts.adversary import Cascade, Oblivious, Step
from sepbench.contracts.errors import NotApplicable, PluginError
from sepbench.contracts.geometry import widened
from sepbench.contracts.randomness import generator_for, global_seed
from sepbench.contracts.setting import Setting
from sepbench.plugins.specs import Bound


def line_up(attacks: Sequence[Bound], setting: Setting, points: int, seed: int) -> Cascade | Oblivious:
    """A standalone attack as it is; otherwise a cascade in which each step attacks every point on its own."""
    steps: list[Step] = []
    for attack in attacks:
        generator = generator_for("attack", seed, attack.plugin.name)
        threat = setting.threat if attack.plugin.oblivious else widened(setting.threat)
        try:
            with global_seed(generator.initial_seed()):
                made = attack(replace(setting, threat=threat, generator=generator))
        except NotApplicable as error:
            if attack.plugin.standalone:
                raise
            made = _refusing(attack.label, error)
        if isinstance(made, Oblivious) != attack.plugin.oblivious:
            raise PluginError(f"attack {attack.label!r} must return an Oblivious exactly if it is declared oblivious.")
        if isinstance(made, Oblivious) or (isinstance(made, Cascade) and attack.plugin.standalone):
            return made
        if isinstance(made, Cascade):
            steps += made.steps
        elif isinstance(made, Step):
            steps.append(replace(made, name=attack.label))
        elif callable(made):
            steps.append(Step(attack.label, made))
        else:
            raise PluginError(f"attack {attack.label!r} returned {type(made).__name__}, not an attack.")
    return Cascade(tuple(steps), audit=points)


def _refusing(name: str, error: NotApplicable) -> Step:
    def refuse(*_: object) -> NoReturn:
        raise error

    return Step(name, refuse)
