"""What is asked of a sweep's winner at the end: its scores in detail, its baselines, `data.test`, and a few answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.data.conversation import read_conversations
from engine.data.groups import find_overlap
from engine.errors import FinesweepError, InputError
from engine.files import file_digest, write_whole
from engine.protocol import CHECK_FILE, DataFile
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import TrialAdapter, ask_about, assess
from orchestrator.evaluation.grouping import Grouping
from orchestrator.evaluation.prompt_format import check_prompt_format
from orchestrator.evaluation.results import MetricSet, with_answers
from orchestrator.evaluation.samples import Sample, TrainOverlap, read_whole, some_training_answers
from orchestrator.evaluation.training_data import UNKNOWN_SPLIT, all_it_may_have_read, has_known_examples
from orchestrator.metrics.scoring import are_labels, refuse_unfit_metrics
from orchestrator.metrics.table import Metric
from orchestrator.results.models import best_of_each_model
from orchestrator.results.ranking import ranked
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.baselines import BaselineEvaluation
from orchestrator.runners.engine.preflight import Preflight
from orchestrator.store.eval_results import (
    EVAL_RESULTS,
    SAMPLES_SHOWN,
    EvalResult,
    Kind,
    keep_eval_result,
    read_eval_results,
    sample_answers,
)
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, SAMPLE_ANSWERS, TrialFiles, read_answers
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Pool

_TOKENS_PAST_A_LABEL = 16
_TOKENS_OF_A_SENTENCE = 32


class FinalEvaluation:
    def __init__(
        self,
        preflight: Preflight,
        metrics: Sequence[Metric],
        reporter: Reporter,
        samples: bool = False,
        knows_split: bool = True,
    ) -> None:
        """Read `data.test` now, so that a fault in it shows before any trial is spent.

        Without `knows_split`, a trial may train on any row of `data.train`, so no share of it counts as held out.
        """
        self._preflight = preflight
        self._reporter = reporter
        spec = preflight.spec
        self._trained = preflight.data if knows_split else all_it_may_have_read(spec.data, preflight.cache, reporter)
        self._knows_split = knows_split
        self._is_share_unknown = not knows_split and isinstance(spec.data.eval, float)
        # A program's own held-out examples give those scores.
        self._scores_held_out = not self._is_share_unknown and (knows_split or not metrics)
        self._wants_samples = samples and not self._is_share_unknown and spec.generation.examples != 0
        self._wanted = MetricSet.of(spec.search.objectives, metrics)
        self._test: tuple[Sample, TrainOverlap] | None = None
        if spec.data.test is not None:
            try:
                test = read_whole(
                    "data.test",
                    preflight.data_config,
                    spec.data.test,
                    system_prompt=preflight.all_data.system_prompt.text,
                    trained=preflight.all_data,
                    keep_bad=spec.prefers,
                    cache=preflight.cache,
                    reporter=reporter,
                )
            except InputError as error:
                raise InputError(f"data.test: {error}") from None
            self._test = test, self._seen(test)
            right = test.right_answers(metrics) if metrics else []
            if right:
                refuse_unfit_metrics(metrics, right, some_training_answers(preflight.data), "data.test")

    def _seen(self, sample: Sample, winner: TrialAdapter | None = None) -> TrainOverlap:
        """Return the overlap with what the winner was trained on, or with no winner, what any trial may be."""
        preflight = self._preflight
        start = preflight.start_of(winner.config) if winner else preflight.any_start
        return TrainOverlap.between(self._trained, start, sample, preflight.spec.data.group_by)

    def notices(self) -> list[str]:
        notices = []
        if self._is_share_unknown:
            notices.append(f"{UNKNOWN_SPLIT}, so the winner is scored on none of them. Name a file in data.eval")
        if self._test:
            test, seen = self._test
            notices += [*(f"data.test: {notice}" for notice in test.notices), *seen.notices(test.name)]
            data = self._preflight.data
            if data.held_out and not self._is_share_unknown:
                shared = find_overlap(data.held_out, test.grouped, data.system_prompt.varies).either
                if shared:
                    notices.append(
                        f"data.test shares the prompts or groups of {shared:,} examples with the data "
                        "that picks the winner"
                    )
        retain = self._preflight.retain
        if retain:
            notices += [*(f"data.retain: {n}" for n in retain.notices), *self._seen(retain).notices(retain.name)]
        return notices

    def run(self, info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer) -> None:
        """Score the winner on each file, and then the baselines. What has been scored already is not scored again."""
        self._score_winner(info, trials, store, pool, writer)
        if self._knows_split and self._preflight.held_out:
            self._score_baselines(info, trials, store, pool, writer)

    def _score_baselines(
        self, info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer
    ) -> None:
        """Give each model's best trial its baselines."""
        best = ranked(trials, info.objectives)
        if not best:
            return
        winner = StoredSweep(info.name, store).winner()
        best.sort(key=lambda trial: trial.number != winner.number)
        files = {trial.number: TrialFiles(store.trial(info.name, trial.number)) for trial in best}
        for trial in best_of_each_model(best):
            preflight = self._preflight.of(trial.config)
            config = preflight.current_config(trial, info.execution)
            if not config:
                continue
            own = files[trial.number]
            candidate = TrialAdapter(trial=trial, config=config, adapter=own.adapter, worker=pool.first())
            held_out = preflight.held_out_sample
            if not self._wanted.on_answers and "held_out" in self._samples():  # labels, which no objective scored
                if "held_out" not in _made(own) and own.adapter.exists():
                    keep_eval_result(own, self._score_held_out(candidate, held_out, own))
                    writer.finish(own)
                candidate = _answering_labels(candidate, held_out)
            baselines = BaselineEvaluation(
                spec=preflight.spec,
                wanted=self._wanted,
                held_out=held_out,
                training=preflight.data_of(config.data),
                parameters=preflight.models[config.model.name].facts.parameters,
                reporter=self._reporter,
            )
            if baselines.run(candidate, own, others=files.values()):
                writer.finish(own)

    def _score_winner(self, info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer) -> None:
        best = ranked(trials, info.objectives)
        if not best:
            return
        number = StoredSweep(info.name, store).winner().number
        best.sort(key=lambda trial: trial.number != number)
        if best[0].number != number:
            if self._test:
                self._reporter.say("The winner is a replay of a pruned trial. `evaluate --data` scores it on data.test")
            return
        files = {trial.number: TrialFiles(store.trial(info.name, trial.number)) for trial in best}
        own = files[best[0].number]
        if not own.adapter.exists():
            if self._test:
                self._reporter.say("The winner's adapter has been cleaned away, so data.test cannot be scored")
            return
        samples = {kind: one for kind, one in self._samples().items() if _made(own).get(kind) != one.file.digest}
        lacks_answers = self._wants_samples and not sample_answers(own)
        if not (samples or lacks_answers):
            return
        config = best[0].config
        if has_known_examples(best[0]):
            config = self._preflight.current_config(best[0], info.execution) or config
        elif not self._may_ask(TrialAdapter(best[0], config, own.adapter, pool.first()), own):
            return
        tested = [f"trial {n}" for n, theirs in files.items() if "test" in _made(theirs) and theirs is not own]
        for kind, sample in samples.items():
            winner = TrialAdapter(trial=best[0], config=config, adapter=own.adapter, worker=pool.first())
            try:
                if kind == "held_out":
                    result = self._score_held_out(winner, sample, own)
                elif kind == "test":
                    result = self._score_test(winner, sample, [*tested, *_tested_by_ancestors(info, store, sample)])
                else:
                    result = self._score_retention(winner, sample)
            except FinesweepError as error:
                raise FinesweepError(
                    f"the trials are done and kept, but trial {best[0].number} could not be scored on "
                    f"{sample.name}: {error}"
                ) from error
            keep_eval_result(own, result)
            writer.finish(own)
        if self._wants_samples and not sample_answers(own):
            self._answer_samples(
                TrialAdapter(trial=best[0], config=config, adapter=own.adapter, worker=pool.first()), own
            )

    def _may_ask(self, winner: TrialAdapter, files: TrialFiles) -> bool:
        """Return whether an adapter that another program trained loads, and may know our prompt format."""
        if not (winner.adapter / CHECK_FILE).exists():
            return False
        try:
            notices = check_prompt_format(winner, files.folder, self._trained.system_prompt, self._trained)
        except InputError as error:  # the sweep has succeeded all the same
            self._reporter.say(f"The winner is not scored any further, since {error}", "warning")
            return False
        for notice in notices:
            self._reporter.notify(notice)
        return True

    def _answer_samples(self, winner: TrialAdapter, files: TrialFiles) -> None:
        held_out = self._preflight.held_out
        chats = (one for one in read_conversations(Path(held_out.path)) if one.questions) if held_out else ()
        by_prompt = {repr(one.messages[:-1]): one for one in chats}
        if not by_prompt:
            return
        with TemporaryDirectory(dir=self._preflight.cache) as folder:
            path = Path(folder) / "samples.jsonl"
            write_whole(path, "".join(f"{one.to_json()}\n" for one in list(by_prompt.values())[:SAMPLES_SHOWN]))
            sample = Sample("a few prompts", DataFile(path=str(path), digest=file_digest(path)))
            try:
                found = ask_about(winner, sample, self._reporter, answers=None, base_answers=False)
            except FinesweepError as error:  # the sweep has succeeded all the same
                self._reporter.say(f"There are no sample answers: {error}", "warning")
                return
        if found.answers:
            files.keep_answers(found.answers, SAMPLE_ANSWERS)

    def _samples(self) -> dict[Kind, Sample]:
        preflight = self._preflight
        samples: dict[Kind, Sample] = {}
        if preflight.held_out and self._scores_held_out:
            held_out = preflight.held_out_sample
            has_details = any(metric.beside for metric in self._wanted.on_answers)
            if has_details or (not preflight.spec.prefers and are_labels(held_out.references())):
                samples["held_out"] = held_out
        if self._test:
            samples["test"] = self._test[0]
        if preflight.retain:
            samples["retain"] = preflight.retain
        return samples

    def _score_retention(self, winner: TrialAdapter, sample: Sample) -> EvalResult:
        # A classifier's few tokens would not show how a sentence goes on.
        most = max(_TOKENS_OF_A_SENTENCE, winner.config.generation.limit)
        return assess(_with_token_limit(winner, most), "retain", sample, MetricSet(), None, self._reporter)

    def _score_test(self, winner: TrialAdapter, sample: Sample, tested: Sequence[str]) -> EvalResult:
        wanted = self._wanted.suited_to(sample.references())
        fits_limit = self._preflight.spec.generation.max_new_tokens is None
        result = assess(
            winner, "test", sample, wanted, self._seen(sample, winner), self._reporter, fits_limit=fits_limit
        )
        if tested:
            result.notices.append(
                f"data.test was also scored on {', '.join(tested)}, which won before. "
                "Searching on because of a test score makes the next one look better than it is"
            )
        return result

    def _score_held_out(self, winner: TrialAdapter, sample: Sample, files: TrialFiles) -> EvalResult:
        """Score the winner on the held-out data, reusing the answers that ranked it if there are any."""
        wanted = self._wanted.suited_to(sample.references())
        seen = self._seen(sample, winner)
        answers = read_answers(files.artifacts / ANSWERS)
        if not (answers and self._wanted.on_answers):
            return assess(_answering_labels(winner, sample), "held_out", sample, wanted, seen, self._reporter)
        result = EvalResult(
            kind="held_out",
            trial=winner.trial.number,
            source=sample.name,
            data_digest=sample.file.digest,
            examples=len({at if one.conversation is None else one.conversation for at, one in enumerate(answers)}),
            metrics={},
            overlap=seen.count,
        )
        return with_answers(
            result,
            wanted.on_answers,
            answers=answers,
            base=read_answers(files.artifacts / BASE_ANSWERS),
            groups=Grouping(sample.grouped).of_answers(answers),
            losses=[0] * len(answers),
            known_labels=seen.labels,
        )


def _with_token_limit(winner: TrialAdapter, tokens: int) -> TrialAdapter:
    return replace(winner, config=winner.config.with_values({"generation.max_new_tokens": tokens}))


def _answering_labels(winner: TrialAdapter, sample: Sample) -> TrialAdapter:
    """Limit generation to just over the longest label, so that a base model that rambles costs little time."""
    longest = max(len(label.encode()) for label in sample.references()) + _TOKENS_PAST_A_LABEL
    return _with_token_limit(winner, min(longest, winner.config.generation.limit))


def _made(files: TrialFiles) -> dict[Kind, str]:
    return {found.kind: found.data_digest for found in read_eval_results(files.artifacts / EVAL_RESULTS)}


def _tested_by_ancestors(info: SweepInfo, store: Store, test: Sample) -> Iterator[str]:
    """Yield the sweeps that this one follows on from, and that scored the same test data."""
    seen = {info.name}
    ancestor = store.find(info.parent) if info.parent else None
    while ancestor and ancestor.name not in seen:
        seen.add(ancestor.name)
        folders = store.sweep(ancestor.name).glob("trials/*")
        if any(_made(TrialFiles(folder)).get("test") == test.file.digest for folder in folders):
            yield f"a trial of the sweep {ancestor.name}"
        ancestor = store.find(ancestor.parent) if ancestor.parent else None
