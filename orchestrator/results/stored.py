"""A stored sweep, for the commands that read one: from the store where it is there, else from MLflow."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from engine.protocol import Answer
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.metrics.table import Metric
from orchestrator.results.ranking import ranked
from orchestrator.results.replays import SeedReplays, read_seed_replays
from orchestrator.results.sources import find_source
from orchestrator.results.winner import choose_winner
from orchestrator.spec.loading import load_spec
from orchestrator.spec.objectives import load_metrics
from orchestrator.spec.schema import Spec
from orchestrator.spec.writing import short
from orchestrator.store.baselines import BASELINE_SCORES, BaselineScores, read_baseline_scores
from orchestrator.store.data_sets import pinned
from orchestrator.store.eval_results import EVAL_RESULTS, EvalResult, read_eval_results
from orchestrator.store.identity import data_locations, may_change
from orchestrator.store.journal import metric_key
from orchestrator.store.records import Trial
from orchestrator.store.status import SweepStatus
from orchestrator.store.store import Store, size_of
from orchestrator.store.trial_files import ANSWERS, ROW_SCORES, RowScores, TrialFiles, read_answers, read_row_scores
from orchestrator.tracking import runs
from orchestrator.tracking.connection import Tracking, default_uri
from orchestrator.tracking.sharing import shared_result, shared_trial

TRUST = "model.trust_remote_code"
FINAL_SUFFIX = "-final"
# `final` gives these its own values.
_SET_BY_FINAL = ("data.max_train_examples", "train.steps", "train.epochs", "train.eval_every")


def _spec_of(sweep: str | Path | Spec, store: Store) -> Spec | None:
    """Return the spec that `sweep` is or names. A sweep's name wins over a file's."""
    if isinstance(sweep, Spec):
        return sweep
    name = str(sweep)
    if name not in store.names() and (name.endswith((".yaml", ".yml")) or Path(name).is_file()):
        return load_spec(name)
    return None


def name_of(sweep: str | Path, store: Store) -> str:
    spec = _spec_of(sweep, store)
    return spec.name if spec else str(sweep)


class StoredSweep:
    def __init__(self, sweep: str | Path | Spec, store: Store, tracking_uri: str | None = None) -> None:
        """`sweep` is a name, a spec or its file. An explicit `tracking_uri` is read in place of the store."""
        self.store = store
        self.spec = _spec_of(sweep, store)
        self.name = self.spec.name if self.spec else str(sweep)
        self.folder = self.spec.modules if self.spec else Path.cwd()
        """Where an objective's module is looked for."""
        self.source = find_source(self.name, self.spec, store, tracking_uri)
        self.tracking = self.source.tracking
        if not self.spec and self.source.modules and self.source.modules.is_dir():
            self.folder = self.source.modules
        found = self.source.identity
        self.id = found.id
        self.objectives = found.objectives
        self.made_in_format = found.made_in_format
        self.revisions = found.revisions
        self.metric_revisions = found.metric_revisions
        self.held_out_digest = found.held_out_digest
        self.held_out_overlap = found.held_out_overlap
        self.held_out_recalled = found.held_out_recalled
        self.held_out_is_capped = found.held_out_is_capped
        self._parent = found.parent
        self.retain_digest = found.retain_digest
        self._final_of = found.final_of

    @cached_property
    def runs(self) -> list[tuple[str, Trial]]:
        found = self.source.runs
        self._settle_states([run for sweep, run in found if sweep == self.id and run.replay is None])
        return found

    @cached_property
    def status(self) -> SweepStatus | None:
        return self.source.status()

    @property
    def is_running(self) -> bool:
        return bool(self.status and self.status.is_running)

    @cached_property
    def trials(self) -> list[Trial]:
        trials = self.source.trials()
        self._settle_states(trials)
        return trials

    def _settle_states(self, trials: Sequence[Trial]) -> None:
        """While the sweep runs, a trial that waits for a worker is paused. Once it does not, no trial is running."""
        status = self.status
        if not status:
            return
        for trial in (trial for trial in trials if trial.state in ("running", "interrupted")):
            if not status.is_running:
                trial.move("interrupt")
            elif trial.number in status.running:
                trial.move("start")
            elif trial.state == "interrupted" or trial.number in status.waiting:
                trial.move("pause")

    def _neighbour(self, name: str) -> "StoredSweep":
        return StoredSweep(name, self.store, None if self.source.is_local else self.tracking.uri)

    def parent(self) -> "StoredSweep | None":
        """Return the sweep that this one follows on from, unless that has been removed or is out of reach."""
        with suppress(FinesweepError):
            return self._neighbour(self._parent) if self._parent else None
        return None

    def experiment_name(self) -> str:
        return self.source.experiment_name()

    def not_in_mlflow(self, trials: Sequence[Trial] | None = None) -> str | None:
        """Return which of these finished trials, by default all, have no run there, and what to do about it."""
        present = {trial.run_id for _, trial in self.runs}
        numbers = [str(t.number) for t in trials or self.trials if t.finished and t.run_id not in present]
        if not numbers:
            return None
        return (
            f"MLflow has no run of trial {', '.join(numbers)} under {self.name!r}: not sent yet, or deleted or renamed "
            "there. `finesweep run` on the sweep's spec sends what is missing"
        )

    def trial(self, number: int) -> Trial:
        for trial in self.trials:
            if trial.number == number:
                return trial
        raise InputError(f"the sweep {self.name!r} has no trial {number}; it has {len(self.trials)}, counted from 0")

    @cached_property
    def seed_replays(self) -> SeedReplays:
        folder = self.store.sweep(self.name) if self.source.is_local else None
        return read_seed_replays(self.tracking, lambda: [run for sweep, run in self.runs if sweep == self.id], folder)

    def winner(self) -> Trial:
        best = choose_winner(self.trials, self.objectives, self.seed_replays)
        if not best:
            if self.is_running:
                raise FinesweepError(f"{self.name!r} is still running, and no trial has completed yet")
            raise FinesweepError(f"no trial of {self.name!r} has completed, so there is no adapter")
        return best

    def chosen(self, number: int | None) -> Trial:
        """Return the trial that `--trial` names, or else the best."""
        return self.winner() if number is None else self.trial(number)

    def with_adapter(self, trial: Trial) -> Trial | None:
        """Return the trial if it has an adapter, and otherwise a replay of its configuration that has one.

        That is the replay under the trial's own seed, or else the best.
        """
        files = self.files(trial)
        if trial.state == "complete" and files and files.adapter.exists():
            return trial
        with suppress(FinesweepError):  # replays are only in MLflow, which may be out of reach
            replays = [run for sweep, run in self.runs if sweep == self.id and run.replay_of == trial.config_digest]
            alike = [run for run in replays if all(key == "seed" or may_change(key) for key in run.replay or ())]
            candidates = ranked(alike, self.objectives)
            candidates.sort(key=lambda replay: replay.config.seed != trial.config.seed)
            if trial.state == "complete" and not files:
                candidates.insert(0, trial)
            for run in candidates:
                if runs.has_artifact(self.tracking, run.run_id or "", "adapter"):
                    return run
        return None

    @cached_property
    def notices(self) -> list[str]:
        """What every command that uses the sweep has to say."""
        unfinished = self.status.notice() if self.status else None
        return [*filter(None, [unfinished]), *self.winner_notices]

    @cached_property
    def winner_notices(self) -> list[str]:
        """Those that are about the choice of the winner."""
        return [*filter(None, [self.seed_replays.notice]), *self._final_notices()]

    def _final_notices(self) -> list[str]:
        """Say if `final` made the sweep from another winner than today's."""
        made_from = self._final_of
        if not self.trials or not (made_from or self.name.endswith(FINAL_SUFFIX)):
            return []
        name = made_from.sweep if made_from else self.name.removesuffix(FINAL_SUFFIX)
        try:
            winner = self._neighbour(name).winner()
        except FinesweepError:  # it has been removed, or is out of reach
            return []
        own = self.trials[0].config.flat()
        if made_from:
            own |= made_from.params
            now = winner.params
        else:  # before format 3, only its settings tell
            now = {key: winner.config.flat()[key] for key in winner.params if key not in _SET_BY_FINAL}
        changed = [key for key, value in now.items() if key != "seed" and own[key] != value]
        if not changed:
            return []
        differences = ", ".join(f"{key} {short(now[key])}, not {short(own[key])}" for key in changed)
        return [
            f"{self.name} was not trained from today's winner of {name}, trial {winner.number}, which has "
            f"{differences}. `finesweep final {shlex.quote(name)} --restart` trains that one."
        ]

    def refuse_unasked_code(self, trial: Trial, changed: Container[str]) -> None:
        """Refuse `trust_remote_code` that comes from a server, unless the user has set it on this machine."""
        if trial.config.model.trust_remote_code and not self.source.is_local and TRUST not in changed:
            raise InputError(
                f"trial {trial.number} lets {trial.config.model.name} run its own Python code on this machine. "
                f"If you trust that model, pass --set {TRUST}=true"
            )

    @property
    def judge(self) -> JudgeConfig:
        """The judge that the spec names, or else the last run's."""
        if self.spec and self.spec.judge.url:
            return self.spec.judge
        return self.source.judge

    def trusted_metrics(self, notify: Callable[[str], None], judge: JudgeConfig | None = None) -> list[Metric]:
        """Return the sweep's metrics on answers. A function that only a server names is not imported."""
        judge = judge or self.judge
        named_here = [objective.name for objective in self.spec.search.objectives] if self.spec else []
        metrics: list[Metric] = []
        for objective in self.objectives:
            reason = None
            if objective.metric.needs == "judge" and not judge.url:
                reason = "its judge is not kept on a server"
            elif not (objective.is_built_in or objective.name in named_here or self.source.is_local):
                reason = "a function that only the server names is not imported"
            else:
                try:
                    metrics += load_metrics([objective], self.folder, judge, self.store.cache)
                except InputError as error:
                    if objective.name in named_here:
                        raise
                    reason = str(error)
            if reason:
                notify(f"{objective.name} is not scored ({reason}). To score it, give the spec file as SWEEP")
        return list({metric.name: metric for metric in metrics}.values())

    def locations(self) -> dict[str, Any]:
        """Return the data's latest known paths, which a trial's own settings may be older than."""
        if self.spec:
            return data_locations(pinned(self.spec, self.source.data_commits))
        return self.source.locations

    def files(self, trial: Trial) -> TrialFiles | None:
        return self.source.files(trial)

    def artifact(self, trial: Trial, name: str, downloads: Path) -> Path | None:
        files = self.files(trial)
        if files:
            path = files.artifacts / name
            return path if path.exists() else None
        return runs.download(self.tracking, trial.run_id or "", name, downloads)

    def adapter(self, trial: Trial, downloads: Path) -> Path:
        found = self.artifact(trial, "adapter", downloads)
        if found:
            return found
        raise FinesweepError(f"the adapter of trial {trial.number} is no longer there")

    def replay_answers(self, run_id: str) -> Path:
        """Return where the store keeps the answers of a replay, which a tracking server may not have."""
        return self.store.sweep(self.name) / "replays" / run_id / ANSWERS

    def answers(self, trial: Trial) -> list[Answer]:
        if trial.run_id and self.replay_answers(trial.run_id).exists():
            return read_answers(self.replay_answers(trial.run_id))
        with tempfile.TemporaryDirectory() as folder:
            return read_answers(self.artifact(trial, ANSWERS, Path(folder)))

    def row_scores(self, trial: Trial) -> RowScores:
        with tempfile.TemporaryDirectory() as folder:
            return read_row_scores(self.artifact(trial, ROW_SCORES, Path(folder)))

    def baseline_scores(self, trial: Trial) -> BaselineScores | None:
        with tempfile.TemporaryDirectory() as folder:
            return read_baseline_scores(self.artifact(trial, BASELINE_SCORES, Path(folder)))

    def eval_results(self, trial: Trial) -> list[EvalResult]:
        """Return the results on the held-out classes, `data.test` and `data.retain`, then on each evaluated file."""
        with tempfile.TemporaryDirectory() as folder:
            return read_eval_results(self.artifact(trial, EVAL_RESULTS, Path(folder)))

    def scores(self, trial: Trial) -> dict[str, float]:
        """Return its metrics, and its scores at the end of the sweep under names such as `test/f1`."""
        scores = dict(trial.metrics)
        for result in self.eval_results(trial):
            if result.kind != "file":
                scores |= {f"{result.kind}/{name}": score.adapter for name, score in result.metrics.items()}
            if result.kind == "held_out":
                scores = {name: score.adapter for name, score in result.metrics.items()} | scores
        return scores

    def curve(self, trial: Trial, metric: str) -> list[tuple[int, float]]:
        """Return a metric by step, without the result that is logged after its last step."""
        metric = metric_key(metric)
        files = self.files(trial)
        if files:
            events = (event for event, _ in files.journal.events() if not event.status)
            return [(event.step, event.metrics[metric]) for event in events if metric in event.metrics]
        points = runs.metric_history(self.tracking, trial.run_id or "", metric)
        if trial.finished:
            return [(step, value) for step, value in points if step <= trial.metrics.get("steps", 0)]
        return points


class SharedSweep(StoredSweep):
    """A sweep as a tracking server may know it. What is written for a server is made from this."""

    def __init__(self, stored: StoredSweep) -> None:
        # What its cached properties have found is not taken over.
        vars(self).update({name: value for name, value in vars(stored).items() if not hasattr(StoredSweep, name)})
        self._whole = stored

    @cached_property
    def runs(self) -> list[tuple[str, Trial]]:
        return [(sweep, shared_trial(run)) for sweep, run in self._whole.runs]

    @cached_property
    def trials(self) -> list[Trial]:
        return [shared_trial(trial) for trial in self._whole.trials]

    @cached_property
    def seed_replays(self) -> SeedReplays:
        whole = self._whole.seed_replays
        return replace(whole, runs=[shared_trial(run) for run in whole.runs], notice=None)

    @cached_property
    def status(self) -> SweepStatus | None:
        return self._whole.status

    def _neighbour(self, name: str) -> StoredSweep:
        return SharedSweep(self._whole._neighbour(name))

    def trusted_metrics(self, notify: Callable[[str], None], judge: JudgeConfig | None = None) -> list[Metric]:
        """Return the same metrics, without saying why one cannot be loaded: that quotes an error of the user's code."""
        return self._whole.trusted_metrics(lambda _: notify("An objective could not be loaded to test it"), judge)

    def eval_results(self, trial: Trial) -> list[EvalResult]:
        return [shared_result(result) for result in self._whole.eval_results(trial)]


def list_sweeps(store: Store, tracking_uri: str | None) -> list[dict[str, Any]]:
    """Return what `trials --json` prints with no sweep: those of the store, or else of the server."""
    uri = tracking_uri if store.names() else default_uri(tracking_uri)
    names = runs.sweep_names(Tracking(store, uri)) if uri else store.names()
    sweeps = []
    for name in names:
        stored = StoredSweep(name, store, uri)
        states = Counter(trial.state for trial in stored.trials)
        objective = stored.objectives[0].name
        counts = {state: states[state] for state in ("complete", "pruned", "failed")}
        size = None if uri else size_of(store.sweep(name))
        best = {"objective": objective, "best": stored.winner().metrics.get(objective) if states["complete"] else None}
        state = stored.status.state if stored.status else None
        sweeps.append({"name": name, "trials": states.total(), **counts, "bytes": size} | best | {"status": state})
    return sweeps
