"""`compare`: sweeps, adapters, models and files of answers, scored on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import DEFAULTS, FEWEST_NEW_TOKENS, UNNAMED, FileSource, TrialConfig
from engine.data.conversation import Conversation
from engine.data.rows import Template
from engine.data.seen import UNKNOWN, Seen
from engine.data.templates.formalities import answer_text
from engine.errors import FinesweepError, InputError
from engine.units import counted
from orchestrator.base.processes import removed_if_killed
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import AnyModel, ask_about, unended_notice
from orchestrator.evaluation.grouping import Grouping
from orchestrator.evaluation.prompt_format import FORMAT_KEYS
from orchestrator.evaluation.results import MetricSet
from orchestrator.evaluation.samples import Sample, sample_of_these
from orchestrator.evaluation.training_data import find_seen_data, has_known_examples, seen_by_adapter, seen_by_trial
from orchestrator.inference.adapter import OpenAdapter, adapter_on, choose_adapter, refuse_another_base
from orchestrator.inference.candidates import AnswerFile, Candidate, OutsideModel, config_of
from orchestrator.inference.common_rows import (
    Reader,
    RowId,
    Selection,
    file_selection,
    held_out_selection,
    read_rows,
    shared_test,
)
from orchestrator.inference.evaluate import MAY_BE_SET, refuse_another_reference
from orchestrator.inference.given_answers import pair_answers
from orchestrator.inference.metric_choice import Metrics, choose_metrics, named, refuse_unfit
from orchestrator.inference.paired_scores import Scored, compare_rows
from orchestrator.inference.row_results import ResultCache, RowResult, by_row, from_the_sweep, key_of, merged
from orchestrator.metrics.table import OBJECTIVES
from orchestrator.results.between_sweeps import Comparison, SweepTrial, compare_stored, with_stored_changes
from orchestrator.results.evidence import Evidence
from orchestrator.results.significance import FEWEST_GROUPS
from orchestrator.spec.loading import read_changes
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.space import distinct
from orchestrator.store.store import Store
from orchestrator.workers.interface import Worker
from orchestrator.workers.local_pool import temporary_pool

_OF_EVERY_MODEL = ("generation.max_new_tokens", "model.name", "model.trust_remote_code", *MAY_BE_SET)
_OF_OUTSIDE_MODELS = ("model.precision", "model.quantization", "model.chat_template", "model.template_options")


@dataclass(frozen=True)
class Request:
    data: FileSource | None = None
    metrics: Metrics = ()
    minimized: Sequence[str] = ()
    required: Sequence[str] = ()
    """The names in `--require`."""
    overrides: Overrides = ()
    device: str = "auto"


def compare_candidates(
    candidates: Sequence[Candidate], request: Request, store: Store, reporter: Reporter
) -> Comparison:
    """Compare by the scores that the sweeps have stored if those suffice, and otherwise score the rows."""
    trials = [one for one in candidates if isinstance(one, SweepTrial)]
    if len(trials) < len(candidates) or not _may_go_by_stored(trials, request):
        return _compare_on_rows(candidates, request, store, reporter)
    found = with_stored_changes(compare_stored(trials), trials)
    if trials[0].stored.objectives[0].metric.source not in ("answers", "held_out", "preferences"):
        return found
    has_better_rows = any(one.stored.held_out_overlap for one in trials) or shared_test(
        [one.trial.config.with_values(one.stored.locations()).data for one in trials]
    )
    if not (found.obstacle or has_better_rows):
        return found
    try:
        rescored = _compare_on_rows(candidates, request, store, reporter, fewest_rows=FEWEST_GROUPS)
    except FinesweepError as error:
        return replace(found, notices=[*found.notices, f"They could not be scored on other rows: {error}"])
    if found.obstacle:
        why = f"Their own scores were not used, since {found.obstacle}."
        return replace(rescored, notices=[*rescored.notices, why])
    return rescored


def _may_go_by_stored(trials: Sequence[SweepTrial], request: Request) -> bool:
    if request.data or request.overrides or any(one.trial.state != "complete" for one in trials):
        return False
    first = trials[0]
    if any(name in OBJECTIVES and name not in first.trial.metrics for name in request.required):
        return False
    return list(named(request.metrics)) in ([], [(first.stored.objectives[0].name, None)])


def _compare_on_rows(
    candidates: Sequence[Candidate], request: Request, store: Store, reporter: Reporter, fewest_rows: int = 1
) -> Comparison:
    with temporary_pool([request.device]) as (pool, scratch), removed_if_killed(scratch):
        return _RowComparison(candidates, request, store, reporter, pool.first(), scratch).run(fewest_rows)


@dataclass(eq=False)
class _Participant:
    """A candidate while it is scored."""

    candidate: Candidate
    reader: Reader
    seen: Seen
    chosen: OpenAdapter | None = None
    trained_on: set[RowId] = field(default_factory=set)
    results: dict[RowId, RowResult] = field(default_factory=dict)


class _RowComparison:
    """Scores candidates on the same rows. What needs no model comes first, so a bad file or metric costs no time."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        request: Request,
        store: Store,
        reporter: Reporter,
        worker: Worker,
        scratch: Path,
    ) -> None:
        self._request = request
        self._store = store
        self._reporter = reporter
        self._worker = worker
        self._scratch = scratch
        self._files = 0
        self._notices: list[str] = []
        worker.on_download = reporter.downloading
        trials = [one for one in candidates if isinstance(one, SweepTrial)]
        self._changes = self._read_changes(trials)
        of_trials = {one: self._open_trial(one) for one in trials}
        self._trials = list(of_trials.values())
        self._first = self._trials[0].chosen if trials else None
        """The first sweep's trial. Candidates that are not sweeps are asked with its prompt."""
        self._like = self._first.config if self._first else self._config_without_sweep()
        self._reader = self._trials[0].reader if trials else Reader("", self._like.data)
        self._participants = [
            of_trials[one] if isinstance(one, SweepTrial) else self._outsider(one) for one in candidates
        ]

    def _read_changes(self, trials: Sequence[SweepTrial]) -> dict[str, Any]:
        allowed = [*_OF_EVERY_MODEL, *_OF_OUTSIDE_MODELS]
        if not any(has_known_examples(one.trial) for one in trials):  # otherwise a sweep settles the prompt
            allowed += [*FORMAT_KEYS, "data.group_by"]
        refusal = f"`compare` cannot change it here; only {', '.join(distinct(allowed))} can be set"
        return read_changes(self._request.overrides, lambda key: None if key in allowed else refusal)

    def _new_path(self, suffix: str = "") -> Path:
        self._files += 1
        return self._scratch / f"{self._files}{suffix}"

    def _open_trial(self, candidate: SweepTrial) -> _Participant:
        stored = candidate.stored
        own = _OF_EVERY_MODEL if has_known_examples(candidate.trial) else (*_OF_EVERY_MODEL, *FORMAT_KEYS)
        changes = {key: value for key, value in self._changes.items() if key in own}
        choice = choose_adapter(stored, candidate.number, changes, self._reporter, also=MAY_BE_SET, asks=True)
        folder = self._new_path()
        folder.mkdir()
        chosen = adapter_on(self._worker, choice, folder, self._reporter)
        reader = Reader(
            name=candidate.name,
            data=choice.config.with_values(stored.locations() | _encoding(changes)).data,
            system_prompt=choice.system_prompt.text,
            trained=find_seen_data(stored, choice.trial, choice.config, folder, self._reporter),
            knows_split=has_known_examples(choice.trial),
        )
        return _Participant(
            candidate, reader, seen_by_trial(stored, choice.trial, chosen.adapter, self._reporter), chosen
        )

    def _config_without_sweep(self) -> TrialConfig:
        if not self._request.data:
            raise InputError("none of these is a sweep, so there are no held-out rows. Give --data FILE")
        config = TrialConfig.model_validate({"model": {"name": UNNAMED}, "data": {"train": self._request.data}})
        own = {key: value for key, value in self._changes.items() if key in DEFAULTS and key != "model.name"}
        return config.with_values(own)

    def _outsider(self, candidate: OutsideModel | AnswerFile) -> _Participant:
        seen = UNKNOWN
        if isinstance(candidate, OutsideModel) and candidate.adapter:
            seen = seen_by_adapter(candidate.adapter, self._store, self._reporter)
        return _Participant(candidate, self._reader, seen)

    def _selection(self) -> Selection:
        if self._request.data:
            return file_selection(self._request.data)
        readers = [one.reader for one in self._trials]
        return shared_test([reader.data for reader in readers]) or held_out_selection(readers)

    def run(self, fewest_rows: int) -> Comparison:
        request = self._request
        stored = self._first.stored if self._first else None
        wanted = choose_metrics(
            stored, self._store, self._reporter, request.metrics, request.minimized, request.required, self._changes
        )
        selection = self._selection()
        rendered = self._render(selection, wanted)
        samples = {reader: self._sample(selection.name, rows, reader) for reader, rows in rendered.items()}
        wanted = self._fitted(wanted, samples[self._reader])

        everything = list(rendered[self._reader])
        trained_on = self._find_trained_on(rendered, samples)
        rows = [row for row in everything if row not in trained_on]
        if len(rows) < fewest_rows:
            raise InputError(
                f"{len(rows):,} of the {counted(len(everything), 'row')} of {selection.name} are new to all "
                "candidates. Give --data FILE, with rows that none of them trained on"
            )
        asked = [row for row in rows if all(row in own for own in rendered.values())]
        for participant in self._participants:
            if isinstance(participant.candidate, AnswerFile):
                self._pair(participant, participant.candidate, rendered[self._reader], selection.name)
                asked = [row for row in asked if row in participant.results]
        if not asked:
            raise InputError(f"none of the {len(rows):,} rows that no candidate trained on has an answer in every file")
        for participant in self._participants:
            if not isinstance(participant.candidate, AnswerFile):
                own = rendered[participant.reader]
                self._score(participant, {row: own[row] for row in asked}, samples[participant.reader], wanted)

        lines = [-1 - at if one.bad else at for one, at in _numbered(rendered[self._reader])]
        groups = dict(zip(everything, Grouping(samples[self._reader].grouped).of_examples(lines), strict=True))
        scored = [
            self._scored(participant, rendered[participant.reader], rows, asked) for participant in self._participants
        ]
        found = compare_rows(
            scored,
            {row: groups[row] for row in asked},
            wanted,
            source=selection.name,
            tried=self._tried(selection),
            is_asked_for=bool(request.metrics),
        )
        assert found.rows
        left_out = {"trained_on": len(everything) - len(rows), "unanswered": len(rows) - found.rows}
        notices = [*_left_out_notices(found, left_out), *found.notices, *self._notices, *self._unknown_notices()]
        return replace(found, left_out=left_out, notices=distinct(notices))

    def _render(self, selection: Selection, wanted: MetricSet) -> dict[Reader, dict[RowId, Conversation]]:
        rendered = {}
        self._reporter.status(f"Reading {selection.name}")
        for reader in dict.fromkeys(participant.reader for participant in self._participants):
            rendered[reader], notices = read_rows(selection, reader, keep_bad=wanted.preferences)
            self._notices += [f"{notice}." for notice in notices]
        self._reporter.status(None)
        first = rendered[self._reader]
        for reader, rows in rendered.items():
            differing = sum(row in first and one.messages[-1] != first[row].messages[-1] for row, one in rows.items())
            if differing:
                self._notices.append(
                    f"{reader.name} and {self._reader.name} make different references of {counted(differing, 'row')}. "
                    "Each is scored against its own."
                )
        return rendered

    def _sample(self, name: str, rows: Mapping[RowId, Conversation], reader: Reader) -> Sample:
        return sample_of_these(name, list(rows.values()), reader.data.group_by, self._new_path(".jsonl"))

    def _fitted(self, wanted: MetricSet, sample: Sample) -> MetricSet:
        """Return the metrics, with one to rank by that every candidate can be scored on."""
        is_asked_for = bool(self._request.metrics)
        if not is_asked_for and len(self._trials) < len(self._participants):
            wanted = wanted.suited_to(sample.references())
            if wanted.on_answers:
                wanted = replace(wanted, first=wanted.on_answers[0].name)
        refuse_unfit(sample, wanted, self._reader.trained, is_asked_for)
        names = [metric.name for metric in (*wanted.on_answers, *wanted.on_examples)]
        first = next((name for name in (wanted.first, *names) if name in names), "eval_loss")
        for participant in self._participants:
            name, kind = participant.candidate.name, participant.candidate.kind
            if kind == "answers" and first not in (metric.name for metric in wanted.on_answers):
                raise InputError(
                    f"{name} holds answers, which have no {first}. Give a --metric on answers, such as exact_match, "
                    "json_f1 or rouge_l"
                )
            if kind == "model" and first == "preference_accuracy":
                raise InputError(f"{name} is a whole model, so it has no reference model for {first}. Give a --metric")
            if participant.chosen and wanted.preferences:
                refuse_another_reference(participant.chosen.trial, participant.chosen.config)
        return replace(wanted, first=first)

    def _find_trained_on(
        self, rendered: Mapping[Reader, Mapping[RowId, Conversation]], samples: Mapping[Reader, Sample]
    ) -> set[RowId]:
        """Return the rows that any candidate was trained on, in any of the prompts: an outside adapter's is unknown."""
        for participant in self._participants:
            for reader, rows in rendered.items():
                is_seen = participant.seen.among(samples[reader].grouped)
                participant.trained_on.update(row for row, seen in zip(rows, is_seen, strict=True) if seen)
        return {row for participant in self._participants for row in participant.trained_on}

    def _pair(
        self, participant: _Participant, file: AnswerFile, rows: Mapping[RowId, Conversation], source: str
    ) -> None:
        """Match a file's answers to the rows. Each answers the last turn of a conversation."""
        chats = {row: one for row, one in rows.items() if one.questions and not one.bad}
        if not chats:
            raise InputError(f"{source} has no prompts for {file.name} to answer")
        response = Template.parse(self._reader.data.prompt_templates.get("response", ""), "data.response")
        encoding = self._changes.get("data.encoding", "utf-8")
        pairing = pair_answers(file, list(chats.values()), source, response.columns, encoding)
        self._notices += pairing.notices
        for at, (row, conversation) in enumerate(chats.items()):
            if at in pairing.answers:
                *_, asked, reference = conversation.messages
                answer = protocol.Answer(
                    prompt=asked["content"], reference=answer_text(reference), answer=pairing.answers[at]
                )
                participant.results[row] = RowResult(answers=[answer])

    def _model(self, participant: _Participant) -> AnyModel:
        if participant.chosen:
            return AnyModel(participant.chosen.config, participant.chosen.adapter, self._worker)
        candidate = participant.candidate
        assert isinstance(candidate, OutsideModel)
        config = config_of(candidate, self._like, has_sweep=self._first is not None, changes=self._changes)
        if not (candidate.model or "model.name" in self._changes):
            self._notices.append(f"The base model of {candidate.name} is not here, so {config.model.name} is used.")
        if config.model.precision == "auto":
            config = config.with_values({"model.precision": self._worker.ready().default_precision})
        facts = self._worker.ask(protocol.Describe(model=config.model), protocol.Described).facts
        return AnyModel(config.with_values({"model.revision": facts.revision}), candidate.adapter, self._worker)

    def _score(
        self, participant: _Participant, rows: Mapping[RowId, Conversation], whole: Sample, wanted: MetricSet
    ) -> None:
        name = participant.candidate.name
        try:
            model = self._model(participant)
            results = self._results(participant, model, rows, whole, wanted)
        except FinesweepError as error:
            kind = InputError if isinstance(error, InputError) else FinesweepError
            raise kind(f"{name} could not be scored: {error}") from None
        participant.results = {row: results[key_of(one)] for row, one in rows.items()}
        unended = sum(not answer.ended for result in participant.results.values() for answer in result.answers or ())
        if unended and wanted.on_answers:
            self._notices.append(f"{name}: {unended_notice(unended, model.config.generation.limit)}.")

    def _results(
        self,
        participant: _Participant,
        model: AnyModel,
        rows: Mapping[RowId, Conversation],
        whole: Sample,
        wanted: MetricSet,
    ) -> dict[str, RowResult]:
        chosen = participant.chosen
        # Leave alone a limit that the user chose: one that is set now, or one under the default.
        fits_limit = (
            "generation.max_new_tokens" not in self._changes and model.config.generation.limit >= FEWEST_NEW_TOKENS
        )
        folder = self._store.cache if self._store.root.is_dir() else self._scratch
        cache = ResultCache(model, wanted.preferences, fits_limit, folder)
        results = cache.read()
        if chosen and has_known_examples(chosen.trial) and chosen.config == chosen.trial.config:
            results = merged(results, from_the_sweep(chosen.stored, chosen.trial, whole))
        needs_scores = all(metric.name != wanted.first for metric in wanted.on_answers)

        def is_known(result: RowResult) -> bool:
            lacks_answers = wanted.on_answers and result.answers is None
            return not (lacks_answers or (needs_scores and result.scores is None))

        missing = {key_of(one): one for one in rows.values() if not is_known(results.get(key_of(one), RowResult()))}
        if missing:
            if chosen:
                refuse_another_base(chosen)
                self._notices += [f"{notice}." for notice in chosen.check_prompt_format(self._reporter)]
            sample = sample_of_these(participant.candidate.name, list(missing.values()), None, self._new_path(".jsonl"))
            found = ask_about(
                model,
                sample,
                self._reporter,
                answers=None if wanted.on_answers else 0,
                preferences=wanted.preferences,
                base_answers=False,
                fits_limit=fits_limit,
            )
            new = by_row(Path(sample.file.path), found.adapter, found.answers, answered_all=bool(wanted.on_answers))
            results = merged(results, new)
        cache.write(results)
        return results

    def _scored(
        self,
        participant: _Participant,
        rendered: Mapping[RowId, Conversation],
        rows: Sequence[RowId],
        asked: Sequence[RowId],
    ) -> Scored:
        has = participant.results if isinstance(participant.candidate, AnswerFile) else rendered
        is_known = participant.trained_on or participant.seen.is_complete
        return Scored(
            name=participant.candidate.name,
            kind=participant.candidate.kind,
            trial=participant.chosen.trial if participant.chosen else None,
            rows={row: (rendered[row], participant.results[row]) for row in asked},
            trained_on=len(participant.trained_on) if is_known else None,
            lacking=sum(row not in has for row in rows),
        )

    def _tried(self, selection: Selection) -> int:
        """Count the comparisons that luck could win. On held-out rows, those include a sweep's configurations."""
        count = len(self._participants)
        if not selection.is_held_out:
            return count * (count - 1)
        sweeps = {one.chosen.stored.id: one.chosen.stored for one in self._trials if one.chosen}
        configurations = sum(Evidence(stored).tried for stored in sweeps.values())
        return max(count * (count - 1), configurations + count - len(self._trials))

    def _unknown_notices(self) -> list[str]:
        names = [participant.candidate.name for participant in self._participants if not participant.seen.is_complete]
        if not names:
            return []
        return [f"It is not known whether these rows were in the training of {', '.join(names)}."]


def _encoding(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `data.encoding` of `--set`, which overrides the one that is stored with the data's paths."""
    return {key: value for key, value in changes.items() if key == "data.encoding"}


def _numbered(rows: Mapping[RowId, Conversation]) -> list[tuple[Conversation, int]]:
    """Number the good and the bad conversations apart, as a worker does."""
    counts = {False: 0, True: 0}
    numbered = []
    for one in rows.values():
        numbered.append((one, counts[one.bad]))
        counts[one.bad] += 1
    return numbered


def _left_out_notices(found: Comparison, left_out: Mapping[str, int]) -> list[str]:
    notices = []
    if left_out["trained_on"]:
        whose = ", ".join(f"{one.name} {one.trained_on:,}" for one in found.entries if one.trained_on)
        notices.append(f"Left out {counted(left_out['trained_on'], 'row')} that a candidate trained on: {whose}.")
    if left_out["unanswered"]:
        whose = ", ".join(f"{one.name} {one.unanswered:,}" for one in found.entries if one.unanswered)
        notices.append(
            f"Left out {counted(left_out['unanswered'], 'row')} that a candidate has no result for: {whose}."
        )
    return notices
