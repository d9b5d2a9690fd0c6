"""Replaying a command's trials. Anyone can write to a tracking server, so only the user's own command is ever run."""

import json

from engine.config import nest
from engine.errors import InputError
from orchestrator.results.commands import Commands
from orchestrator.results.rescoring import scoring_difference
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.command.comparability import edits_since
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.runners.engine.preflight import run_preflight
from orchestrator.runners.interface import Replaying, TrialRunner
from orchestrator.spec.command import command_conflicts, takes_seed
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import MASK, as_first_recorded
from orchestrator.spec.space import Space
from orchestrator.spec.writing import as_text
from orchestrator.store.identity import learned_settings
from orchestrator.store.records import Trial
from orchestrator.tracking.withholding import WITHHELD, shared_settings, withheld_digest


def own_spec(stored: StoredSweep, original: Trial) -> Spec:
    spec = Commands(stored).spec or stored.spec
    if spec and spec.command.run:
        return spec
    recorded = original.config.flat()
    if stored.source.is_local and MASK not in json.dumps(recorded):
        return Spec.model_validate(nest(recorded) | {"search": {"objective": stored.objectives}})
    why = (
        "its secrets and its environment are not stored"
        if stored.source.is_local
        else "a command from a server is never run"
    )
    raise InputError(f"{stored.name} runs a command, and {why}. Give your spec file as SWEEP")


def refuse_other_command(original: Trial, runner: CommandRunner, stored: StoredSweep) -> None:
    for key, value in original.params.items():
        space = runner.spec.space
        is_offered = any(case.contains(value) for case in space.cases(key))
        if not (stored.source.is_local or is_offered or any(entry.get(key) == value for entry in space.start_with)):
            raise InputError(
                f"trial {original.number} has {key} {as_text(value)[:100]}, which is not in your spec's space. "
                "Arguments from a server are run only if it is"
            )
    before = learned_settings(original.config)
    config = as_first_recorded(runner.configure(original.params), original.config, swept=original.params)
    now = learned_settings(config)
    if original.withheld_digest:
        now = shared_settings(now, original.params)
    differing = [
        key for key in before | now if key.startswith(("command.", "args.")) and before.get(key) != now.get(key)
    ]
    if not differing and original.withheld_digest not in (None, withheld_digest(config, original.params)):
        differing = [f"one of {', '.join(key for key in now if WITHHELD in as_text(now[key]))}"]
    if differing:
        raise InputError(
            f"trial {original.number} cannot run again, since your spec differs from what it ran in "
            f"{', '.join(differing)}. To change something on purpose, keep the spec as it was, and pass --set"
        )


def command_replays(replaying: Replaying) -> list[tuple[Trial, TrialRunner]]:
    stored = replaying.stored
    originals = replaying.originals
    changes = replaying.changes
    seeds = replaying.seeds
    reporter = replaying.reporter
    hardware = replaying.hardware
    spec = own_spec(stored, originals[0])
    changed = spec.with_values(changes)
    for key, reason in command_conflicts(changed, changes, Space()):
        if key in changes:
            raise InputError(f"--set {key}: {reason}")
    if seeds and not takes_seed(changed, spec.space.keys):
        raise InputError("--seeds: a seed would never reach the program; put {seed} in command.run")
    preflight = run_preflight(spec, replaying.worker, stored.store.cache, reporter) if spec.names_model else None
    runner = CommandRunner(spec, reporter, preflight, hardware)
    metrics = stored.trusted_metrics(reporter.notify)
    difference = scoring_difference(stored, metrics) if any(trial.trained for trial in stored.trials) else None
    if difference:
        raise InputError(f"a replay could not be compared with the trials of {stored.name}, since {difference}")
    replays: list[tuple[Trial, TrialRunner]] = []
    for original in originals:
        refuse_other_command(original, runner, stored)
        files = stored.files(original)
        if files and changed.command.check_comparable:
            edits = edits_since(spec, [original], files.folder.parent)
            if edits:
                raise InputError(f"trial {original.number} cannot be replayed, since {edits}")
        for seeded in [{"seed": seed} for seed in seeds] or [{}]:
            own = CommandRunner(spec, reporter, preflight, hardware, changes={**changes, **seeded}, metrics=metrics)
            own.default_answers = original.default_answers
            config = as_first_recorded(own.configure(original.params), original.config, swept=original.params)
            replay = own.new_trial(original.number, original.params, config)
            now = replay.config.flat()
            before = original.config.flat()
            replay.replay = {key: now[key] for key in changes if now[key] != before.get(key)} | seeded
            replay.replay_of = original.config_digest
            replays.append((replay, own))
    return replays
