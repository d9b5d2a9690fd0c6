"""What is asked of a sweep's winner at the end: its classes, `data.test`, and a few of the prompts to retain."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from engine.config import TrialConfig
from engine.data.groups import find_overlap
from engine.errors import FinesweepError, InputError
from orchestrator.judge import scores
from orchestrator.judge.assessment import Candidate, assess
from orchestrator.judge.files import Sample, Seen, read_whole
from orchestrator.judge.grouping import Grouping
from orchestrator.judge.scores import Wanted
from orchestrator.report.progress import Progress
from orchestrator.search.labels import are_labels
from orchestrator.search.objectives import Metric
from orchestrator.store import judgements
from orchestrator.store.judgements import Exchange, Judgement, Kind
from orchestrator.store.records import SweepInfo, Trial, ranked
from orchestrator.store.store import Store
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, TrialFiles, read_answers
from orchestrator.sweep.preflight import Preflight
from orchestrator.sweep.resume import resumed_config
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Pool

_TOKENS_PAST_A_LABEL = 16
_TOKENS_OF_A_SENTENCE = 32


class Closing:
    def __init__(self, preflight: Preflight, metrics: dict[str, Metric], progress: Progress) -> None:
        """Reads `data.test` now, so that a fault in it shows before any trial is spent."""
        self._preflight, self._progress, spec = preflight, progress, preflight.spec
        self._wanted = Wanted.of(spec.search.objectives, metrics)
        self._test: tuple[Sample, Seen] | None = None
        if spec.data.test is not None:
            try:
                test = read_whole(
                    "data.test",
                    spec.data,
                    spec.data.test,
                    system_prompt=preflight.pool.system_prompt.text,
                    keep_bad=spec.prefers,
                    cache=preflight.cache,
                    progress=progress,
                )
            except InputError as error:
                raise InputError(f"data.test: {error}") from None
            self._test = test, self._seen(test)

    def _seen(self, sample: Sample) -> Seen:
        return Seen.between(self._preflight.data, sample, self._preflight.spec.data.group_by)

    def notices(self) -> list[str]:
        notices = []
        if self._test:
            test, seen = self._test
            notices += [*(f"data.test: {notice}" for notice in test.notices), *seen.notices(test.name)]
            data = self._preflight.data
            if data.held_out and (
                shared := find_overlap(data.held_out, test.grouped, data.system_prompt.varies).either
            ):
                notices.append(
                    f"data.test shares the prompts or groups of {shared:,} examples with the data that picks the winner"
                )
        if retain := self._preflight.retain:
            notices += [*(f"data.retain: {n}" for n in retain.notices), *self._seen(retain).notices(retain.name)]
        return notices

    def run(self, info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer) -> None:
        """Each judgement is made once for a winner and a file's content."""
        preflight, best = self._preflight, ranked(trials, info.objectives)
        folders = [TrialFiles(store.trial(info.name, trial.number)) for trial in best]
        if not best or not folders[0].adapter.exists():
            if best and self._test:
                self._progress.note("The winner's adapter has been cleaned away, so data.test cannot be scored")
            return
        config = resumed_config(best[0], preflight, info) or best[0].config
        winner = _Winner(best[0].number, config, folders[0], pool, self._wanted, self._progress)
        due: dict[Kind, tuple[Sample, Callable[[Sample], Judgement]]] = {}
        if preflight.held_out and not preflight.spec.prefers:
            is_whole = preflight.held_out.digest == preflight.pool.eval_digest  # not cut to fit several tokenizers
            held_out = Sample(
                "the held-out data", preflight.held_out, cells=preflight.pool.eval_cells if is_whole else None
            )
            if are_labels(held_out.references(), self._wanted.on_answers):
                due["held_out"] = held_out, lambda sample: winner.classes(sample, self._seen(sample))
        if self._test:
            earlier = [trial.number for trial, files in zip(best, folders, strict=True) if "test" in _made(files)]
            due["test"] = self._test[0], partial(winner.test, seen=self._test[1], earlier=earlier)
        if preflight.retain:
            due["retain"] = preflight.retain, winner.retention
        for kind, (sample, judge) in due.items():
            if _made(winner.files).get(kind) != sample.file.digest:
                try:
                    judgements.keep(winner.files, judge(sample))
                except FinesweepError as error:
                    raise FinesweepError(
                        f"the trials are done and kept, but trial {winner.number} could not be scored on "
                        f"{sample.name}: {error}"
                    ) from error
                writer.finish(winner.files)


def _made(files: TrialFiles) -> dict[Kind, str]:
    return {
        found.kind: found.data_digest for found in judgements.read_judgements(files.artifacts / judgements.JUDGEMENTS)
    }


@dataclass(frozen=True)
class _Winner:
    number: int
    config: TrialConfig
    files: TrialFiles
    pool: Pool
    wanted: Wanted
    progress: Progress

    def _assess(self, kind: Kind, sample: Sample, wanted: Wanted, seen: Seen | None) -> Judgement:
        worker = self.pool.first()
        worker.stopping = threading.Event()  # the loop has set the one that it shared
        candidate = Candidate(self.number, self.config, self.files.adapter, worker)
        return assess(candidate, kind, sample, wanted, seen, self.progress)

    def _answering_in(self, tokens: int) -> Self:
        return replace(self, config=self.config.with_values({"generation.max_new_tokens": tokens}))

    def retention(self, sample: Sample) -> Judgement:
        # A classifier's few tokens would not show how a sentence goes on.
        most = max(_TOKENS_OF_A_SENTENCE, self.config.generation.max_new_tokens)
        return self._answering_in(most)._assess("retain", sample, Wanted(), None)

    def test(self, sample: Sample, seen: Seen, earlier: Sequence[int]) -> Judgement:
        found = self._assess("test", sample, self.wanted.suited_to(sample.references()), seen)
        others = ", ".join(str(number) for number in earlier if number != self.number)
        again = (
            f"data.test was also scored on trial {others}, which won before. "
            "Searching on because of a test score makes the next one look better than it is"
        )
        return found.model_copy(update={"notices": [*found.notices, *[again] * bool(others)]})

    def classes(self, sample: Sample, seen: Seen) -> Judgement:
        """From the answers that ranked the trial, where there are some."""
        wanted = self.wanted.suited_to(sample.references())
        answers, base = (read_answers(self.files.artifacts / name) for name in (ANSWERS, BASE_ANSWERS))
        if not (answers and self.wanted.on_answers):
            # Nobody asked for these answers, so a base model must not ramble on in them.
            longest = max(len(label.encode()) for label in sample.references()) + _TOKENS_PAST_A_LABEL
            most = min(longest, self.config.generation.max_new_tokens)
            return self._answering_in(most)._assess("held_out", sample, wanted, seen)
        before: Sequence[str | None] = [answer.answer for answer in base] if base else [None] * len(answers)
        exchanges = [Exchange(**answer.model_dump(), base=was) for answer, was in zip(answers, before, strict=True)]
        notices: list[str] = []
        return Judgement(
            kind="held_out",
            trial=self.number,
            source=sample.name,
            data_digest=sample.file.digest,
            examples=len(exchanges),
            metrics=scores.answer_scores(wanted, exchanges, Grouping(sample.grouped).of_answers(answers), notices),
            classification=scores.classify(exchanges, seen.labels),
            overlap=seen.overlap.either,
            worst=scores.worst(wanted, exchanges, [0] * len(exchanges)),
            answers=exchanges,
            notices=notices,
        )
