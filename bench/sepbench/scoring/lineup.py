"""Builds a row's stages from the attack and verifier plugins that it names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from sepbench.contracts.adversary import Cascade, Oblivious, Step
from sepbench.contracts.errors import NotApplicable, PluginError
from sepbench.contracts.randomness import generator_for, global_seed
from sepbench.contracts.setting import Setting
from sepbench.contracts.stage import Method, Phase
from sepbench.plugins.specs import Bound

_FEW = 32
"""Points in each call of a verifier that is a bare function, so that progress shows and a kill costs little."""


def line_up(attacks: Sequence[Bound], setting: Setting, points: int, seed: int) -> Cascade | Oblivious:
    """A standalone attack as it is; otherwise a cascade in which each step attacks every point on its own."""
    steps: list[Step | Method] = []
    for attack in attacks:
        try:
            made = _make(attack, setting, seed)
        except NotApplicable as error:
            if attack.plugin.standalone:
                raise
            made = _refusing(attack.label, "attack", error)
        if isinstance(made, Oblivious) != attack.plugin.oblivious:
            raise PluginError(f"attack {attack.label!r} must return an Oblivious exactly if it is declared oblivious.")
        if isinstance(made, Oblivious) or (isinstance(made, Cascade) and attack.plugin.standalone):
            return made
        if isinstance(made, Cascade):
            steps += made.steps
        elif isinstance(made, Step | Method):
            steps.append(replace(made, name=attack.label))
        elif callable(made):
            steps.append(Step(attack.label, made))
        else:
            raise PluginError(f"attack {attack.label!r} returned {type(made).__name__}, not an attack.")
    return Cascade(tuple(steps), audit=points)


def attack_methods(cascade: Cascade) -> list[Method]:
    return [step.method() if isinstance(step, Step) else replace(step, phase="attack") for step in cascade.steps]


def proof_methods(verifier: Bound, setting: Setting, seed: int) -> list[Method]:
    try:
        made = _make(verifier, setting, seed)
    except NotApplicable as error:
        return [_refusing(verifier.label, "cheap proof", error)]
    if callable(made):
        return [Method(verifier.label, made, chunk=_FEW)]
    given = made if isinstance(made, Sequence) else [made]
    methods = [method for method in given if isinstance(method, Method) and method.phase != "attack"]
    if len(methods) != len(given):
        raise PluginError(f"verifier {verifier.label!r} must return a stage, or `Method`s that are proofs.")
    return methods


def _make(plugin: Bound, setting: Setting, seed: int) -> object:
    generator = generator_for(plugin.plugin.kind, seed, plugin.plugin.name)
    with global_seed(generator.initial_seed()):
        return plugin(replace(setting, generator=generator))


def _refusing(name: str, phase: Phase, error: NotApplicable) -> Method:
    def refuse(*_: object) -> NoReturn:
        raise error

    return Method(name, refuse, phase, "black-box")
