"""What a stored result depends on. It is computed again when its key changes, and only then."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import sepbench
from sepbench.contracts.task import Task
from sepbench.plugins.declaring import Plugin
from sepbench.plugins.digests import code_digest, file_digest, is_python, modules_away_from
from sepbench.plugins.loading import PluginFile
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound
from sepbench.results.header import FileNote, Job

TRAINING = ("adapters", "contracts", "plugins", "separation")
"""The parts of the core that can change weights."""
SCORING = (*TRAINING, "host", "results", "running", "scoring")
"""The parts that can change a record."""
EFFORT = "effort"
"""The parameter by which an attack or a verifier works harder at the same task."""


@cache
def core_digest(parts: tuple[str, ...]) -> str:
    digest = hashlib.sha256(sepbench.__version__.encode())
    for part in parts:
        for path in sorted((Path(sepbench.__file__).parent / part).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Keys:
    """The keys of one plan. Each file is read once, so they all describe one moment."""

    def __init__(self, registry: Registry, device: str) -> None:
        self._registry, self._device = registry, device.partition(":")[0]
        self._code: dict[Plugin, str] = {}
        self._notes: dict[tuple[str, str], FileNote] = {}
        self._imports: dict[Path, str] = {}

    def model(self, task: Task, dataset: Bound, model: Bound, wraps: Sequence[str]) -> str:
        core = (core_digest(TRAINING), torch.__version__, self._device)
        return _hash(core, task.digest, self._fingerprint(dataset), self._fingerprint(model), tuple(wraps))

    def defense(self, job: Job, defense: Bound) -> str:
        """Of the weights that a defense fits. It sees the threat and the seed, but no attack and no test point."""
        who = job.identity
        threat = (who.norm, job.eps, who.oblivious, who.rejection, who.threat)
        return _hash(job.model_key, self._fingerprint(defense), threat, who.seed)

    def job(self, job: Job, used: Sequence[Bound]) -> str:
        return _hash(core_digest(SCORING), job.slot, job.proofs, job.model_key, *map(self._fingerprint, used))

    def lineage(self, job: Job, stages: Sequence[Bound]) -> str:
        """As `job`, whatever effort its attacks and verifiers are given."""
        plain = [replace(each, values={k: v for k, v in each.values.items() if k != EFFORT}) for each in stages]
        return _hash(core_digest(SCORING), job.defense_key, job.points, job.curve, *map(self._fingerprint, plain))

    def notes(self, bound: Bound) -> Iterator[FileNote]:
        """The files that `bound` comes from, or is given."""
        if file := self._registry.file_of(bound.plugin):
            name = f"{bound.plugin.kind} {bound.plugin.name}"
            yield FileNote(role="plugin", given=name, path=str(file.path), digest=file.digest)
        for given, path in bound.files.values():
            role = "dataset" if bound.plugin.kind == "dataset" else "parameter"
            if (role, given) not in self._notes:
                note = {"role": role, "given": given, "path": str(path), "digest": file_digest(path)}
                self._notes[role, given] = FileNote.model_validate(note)
            yield self._notes[role, given]

    def versions(self, bound: Bound) -> dict[str, str]:
        """Digests of what a user may edit in `bound`. A later edit outdates the rows that carry them.

        A new release of a built-in attack, model or dataset does not: stored rows outlive upgrades.
        """
        plugin = bound.plugin
        found = {f"{note.role} {note.given}": note.digest for note in self.notes(bound)}
        found |= {f"imports of {given}": self._away(path) for given, path in bound.files.values() if is_python(path)}
        if plugin.kind == "defense" or not is_built_in(plugin.factory):
            found[f"code {plugin.kind} {plugin.name}"] = _hash(self.code(plugin))
        return found

    def code(self, plugin: Plugin) -> str:
        if plugin not in self._code:
            self._code[plugin] = self._registry.source_digest(plugin)
        return self._code[plugin]

    def _fingerprint(self, bound: Bound) -> tuple[str, ...]:
        return (bound.plugin.name, bound.params, self.code(bound.plugin), *self.versions(bound).values())

    def _away(self, path: Path) -> str:
        if path not in self._imports:
            self._imports[path] = _hash(code_digest(modules_away_from(PluginFile.read(path))))
        return self._imports[path]


def with_model(job: Job, fingerprint: str) -> Job:
    """The job of a model that turned out to have this `fingerprint`. The rows of any other are outdated."""
    keys = {name: _hash(getattr(job, name), fingerprint) for name in ("key", "defense_key", "lineage")}
    return job.model_copy(update=keys | {"versions": job.versions | {f"model {job.model_key}": fingerprint}})


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
