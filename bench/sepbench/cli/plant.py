"""`sepbench plant`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sepbench.cli.request import checked_device, with_options
from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.contracts.geometry import Threat
from sepbench.host import progress
from sepbench.planting.trial import PASS, plant_errors
from sepbench.plugins.building import build_task
from sepbench.plugins.models import build_model
from sepbench.plugins.registry import Registry, default_name
from sepbench.plugins.specs import Spec
from sepbench.running.plan import check_task, run_check
from sepbench.scoring.identity import adversaries

_LUCK = "random-search"


def plant_command(
    dataset: str,
    options: Mapping[str, str | None],
    model: str | None,
    defenses: Sequence[str],
    attacks: Sequence[str],
    threat: Threat,
    points: int,
    plugins: list[Path],
    device: str,
) -> int:
    """Prints a line for each defense and adversary. 0 if every one of them passed, and otherwise 1."""
    registry, device = Registry(plugins), checked_device(device)
    for name in registry.broken.keys() & {file.name for file in plugins}:
        raise InputError(f"{name} failed to load: {registry.broken[name]}")
    offered = [plugin.name for plugin in registry.all("defense") if registry.file_of(plugin)]
    guards = [registry.bind("defense", spec) for spec in defenses or offered or [default_name("defense")]]
    lineups = list(adversaries([registry.bind("attack", spec) for spec in attacks or [default_name("attack")]]))
    if any(lineup[0].plugin.oblivious for lineup in lineups):
        raise InputError("attack: an oblivious adversary faces no fixed classifier to plant an error in.")
    if not threat.reach:
        raise InputError("eps: must be above 0 to hold an error.")
    task = build_task(registry.bind("dataset", with_options(Spec.parse(dataset), options))).to(device)
    check_task(task, [threat], 1)
    bound = registry.bind("model", model or task.model)
    run_check(bound, task)
    for guard in guards:
        run_check(guard, threat, task.dimension)
    base, passed = build_model(registry, bound, task), True
    for guard in guards:
        try:
            with progress.shown(guard.label):
                outcome = plant_errors(task, base, guard, [*lineups, [registry.bind("attack", _LUCK)]], threat, points)
        except (NotApplicable, PluginError) as error:
            print(f"not tested  {guard.label}: {error}")
            passed = False
            continue
        *found, lucky = outcome.found
        for lineup, count in zip(lineups, found, strict=False):
            enough = count >= PASS * outcome.planted
            passed &= enough
            print(
                f"{'passed' if enough else 'FAILED':10}  {guard.label}: {'+'.join(each.label for each in lineup)} "
                f"found {count} of {outcome.planted} planted errors, and luck {lucky} ({outcome.tried} points tried)"
            )
        if lucky > 0.75 * outcome.planted:
            print(f"{'':10}  Random inputs find most of them too, so here a pass says little.")
    return 0 if passed else 1
