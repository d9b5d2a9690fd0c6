"""Scoring the baselines of a trial that our engine trained. Trials with one model and one prompt share the work."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine import protocol
from engine.data.conversation import Turn, read_conversations
from engine.data.split import PreparedData
from engine.errors import FinesweepError
from engine.files import write_whole
from engine.protocol import Answer
from engine.scores import ExampleScores
from engine.units import counted
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import TrialAdapter, ask_in_batches
from orchestrator.evaluation.baselines import choose_shots, score_baselines, scores_of
from orchestrator.evaluation.results import MetricSet
from orchestrator.evaluation.samples import Sample
from orchestrator.metrics.scoring import are_labels
from orchestrator.metrics.table import Metric
from orchestrator.spec.schema import Spec
from orchestrator.store.baselines import (
    BASELINE_SCORES,
    BaselineName,
    BaselineScores,
    keep_baseline_scores,
    private_file,
    read_baseline_answers,
    read_baseline_scores,
)
from orchestrator.store.eval_results import EVAL_RESULTS, read_eval_results
from orchestrator.store.identity import content_of
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, TrialFiles, read_answers

SHOTS = "few_shot_examples"


@dataclass(frozen=True)
class _Tuned:
    """What a trial and its base model have answered already."""

    metrics: Sequence[Metric] = ()
    answers: Sequence[Answer] = ()
    base: Sequence[Answer] = ()
    groups: Sequence[str] = ()
    """Only for labels that no objective scored. The trial's row scores have the groups of any other answers."""


@dataclass(frozen=True)
class BaselineEvaluation:
    spec: Spec
    wanted: MetricSet
    held_out: Sample
    training: PreparedData
    parameters: int
    reporter: Reporter

    def run(self, candidate: TrialAdapter, files: TrialFiles, others: Iterable[TrialFiles]) -> bool:
        """Give the trial its baselines, and return whether that changed anything. `others` may have them already."""
        tuned = self._tuned(files)
        shots = self._shots(tuned)
        inputs = self._digest(candidate, tuned, shots)
        known = {one: scores for one in (files, *others) if (scores := _scores_in(one)) and scores.inputs == inputs}
        if files in known:
            return False

        answers: dict[BaselineName, Sequence[Answer]] = {"base": tuned.base}
        rows: dict[BaselineName, ExampleScores] = {}
        shot_count = 0
        if known:
            holder, earlier = known.popitem()
            answers |= {name: read_baseline_answers(holder, name) for name in earlier.baselines if name != "base"}
            rows = {name: one.held_out for name, one in earlier.baselines.items() if one.held_out}
            shot_count = earlier.shots
        else:
            try:
                found = self._ask(candidate, tuned, shots)
            except FinesweepError as error:  # the sweep has succeeded all the same
                self.reporter.say(f"Not all baselines could be scored. Run again to retry. {error}", "warning")
                inputs = ""
            else:
                answers |= {"few_shot": found.few_shot_answers, "start": found.start_answers}
                rows = {"base": found.base, "start": found.start} if found.start else {"base": found.base}
                shot_count = found.shots
                self._say_if_fewer(shot_count, len(shots))

        classifier = None
        if tuned.groups:
            classifier = scores_of({metric.name: tuned.answers for metric in tuned.metrics}, tuned.metrics)
        places = {group: place for place, group in enumerate(dict.fromkeys(tuned.groups))}
        scores = BaselineScores(
            inputs=inputs,
            baselines=score_baselines(files, tuned.metrics, tuned.answers, answers, rows),
            shots=shot_count,
            parameters=self.parameters,
            classifier=classifier,
            answer_groups=[places[group] for group in tuned.groups],
        )
        if "few_shot" in scores.baselines:
            write_whole(private_file(files, SHOTS), json.dumps(shots[:shot_count], ensure_ascii=False))
        keep_baseline_scores(files, scores)
        return True

    def _tuned(self, files: TrialFiles) -> _Tuned:
        if self.wanted.on_answers:
            answers, base = (read_answers(files.artifacts / name) for name in (ANSWERS, BASE_ANSWERS))
            return _Tuned(self.wanted.on_answers, answers, base)
        for result in read_eval_results(files.artifacts / EVAL_RESULTS):
            metrics = self.wanted.suited_to([one.reference for one in result.answers]).on_answers
            if result.kind == "held_out" and metrics:
                asked = [
                    Answer(prompt=one.prompt, reference=one.reference, answer=one.answer) for one in result.answers
                ]
                base = [
                    Answer(prompt=one.prompt, reference=one.reference, answer=one.base or "") for one in result.answers
                ]
                return _Tuned(metrics, asked, base, groups=result.answer_groups or [one.prompt for one in asked])
        return _Tuned()

    def _shots(self, tuned: _Tuned) -> list[list[Turn]]:
        if not tuned.answers:
            return []
        return choose_shots(
            read_conversations(self.training.unmixed or self.training.train),
            read_conversations(Path(self.held_out.file.path)),
            count=self.spec.baseline.examples,
            are_labels=are_labels(self.held_out.references(), tuned.metrics),
            seed=self.spec.data.seed,
            system_varies=self.training.system_prompt.varies,
        )

    def _digest(self, candidate: TrialAdapter, tuned: _Tuned, shots: Sequence[list[Turn]]) -> str:
        config = candidate.config
        inputs = [
            config.model.model_dump(mode="json") | {"name": content_of(config.model.name)},
            content_of(config.adapter.init_from),
            config.generation.model_dump(mode="json"),
            self.held_out.file.digest,
            [metric.name for metric in tuned.metrics],
            shots,
        ]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]

    def _ask(self, candidate: TrialAdapter, tuned: _Tuned, shots: list[list[Turn]]) -> protocol.BaselinesAssessed:
        worker = candidate.worker
        answered = candidate.config.generation.examples if tuned.answers else 0

        def job(size: int) -> protocol.AssessBaselines:
            return protocol.AssessBaselines(
                config=worker.put_config(candidate.config),
                data=worker.put_data(self.held_out.file),
                batch_size=size,
                answers=None if tuned.groups else answered,
                preferences=self.spec.prefers,
                shots=shots,
            )

        self.reporter.status("Scoring the baselines")
        try:
            return ask_in_batches(worker, job, protocol.BaselinesAssessed, lambda _: None)
        finally:
            self.reporter.status(None)

    def _say_if_fewer(self, used: int, chosen: int) -> None:
        reason = "more would not fit before the longest prompt, or the chat template refuses them as earlier turns"
        if chosen and not used:
            self.reporter.notify(f"there is no few-shot baseline: {reason.replace('more', 'examples')}")
        elif used < chosen:
            self.reporter.notify(f"the few-shot baseline has {counted(used, 'example')}, and not {chosen}: {reason}")


def _scores_in(files: TrialFiles) -> BaselineScores | None:
    return read_baseline_scores(files.artifacts / BASELINE_SCORES)
