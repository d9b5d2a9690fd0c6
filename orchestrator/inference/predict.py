"""`predict`: an answer for every row of a file, in order, going on from wherever an earlier run stopped."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from engine import protocol
from engine.config import DataConfig, FileSource
from engine.data.conversation import Conversation
from engine.data.other_files import reading
from engine.data.readers.records import BadRecord, Record, Tally
from engine.data.sources import locate, read_prompts, would_read
from engine.errors import FinesweepError, InputError
from engine.files import file_digest
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import ask_in_batches, unended_notice
from orchestrator.inference.adapter import OpenAdapter, choose_adapter, open_adapter
from orchestrator.inference.answer_file import ANSWER, Format, format_of, free_name
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.overrides import Overrides
from orchestrator.store.inputs import Inputs, refuse_writing_over

Row = tuple[Record, Conversation | BadRecord]
_MOST_PROBLEMS_KEPT = 100
_REPLACE = "Name another file, or replace it with --force"


@dataclass
class Predictions:
    trial: int
    out: str
    rows: int = 0
    kept: int = 0
    """Rows that an earlier run had written. The counts below are of the others."""
    failed: int = 0
    unended: int = 0
    """Answers that stop at `generation.max_new_tokens`."""
    problems: list[str] = field(default_factory=list)
    """Why the first few rows that failed did so."""


def answer_rows(
    stored: StoredSweep,
    source: FileSource,
    out: Path,
    reporter: Reporter,
    *,
    number: int | None,
    overrides: Overrides,
    force: bool,
    device: str,
) -> Predictions:
    out = out.expanduser().resolve()
    make_format = format_of(out)
    choice = choose_adapter(stored, number, overrides, reporter, also=("data.encoding",), asks=True)
    trial = choice.trial
    config = choice.config
    data, notices = reading(config.data, source, choice.system_prompt.text, answered=False)
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder")
    if would_read(data.train, out):
        raise InputError(f"--out: {out} is the file to answer, or would be read as one of them; name another")
    refuse_writing_over(out, stored.store, Inputs(stored.name, config))
    contents = _contents(data)
    # The job is known by what decides its answers, never by where the input or the model lies.
    job = [stored.id, trial.number, trial.config_digest, config.generation.limit, data.encoding, contents]
    if data.system != config.data.system:
        job.append(data.system)
    if choice.format_changes:
        job.append(choice.format_changes)
    if source.sheet:
        job.append(source.sheet)
    place = hashlib.sha256(os.fsencode(out)).hexdigest()[:24]
    with stored.store.own(place, "prediction", out.name):
        record = stored.store.root / "predictions" / place
        begun = not force and record.exists() and record.read_text(encoding="utf-8") == json.dumps(job)
        if out.exists() and out.stat().st_size and not (begun or force):
            raise InputError(f"--out: {out} exists, and is not this trial's answers to this file. {_REPLACE}")
        result = Predictions(trial.number, str(out))
        columns = _survey(data, result, notices, reporter)
        layout = make_format(columns)
        if ANSWER in columns:
            notices.append(f"The file's own {ANSWER!r} is kept as {free_name(ANSWER, columns, 'given_')!r}")
        for notice in notices:
            reporter.notify(notice)
        size = _find_written(out, layout, data, result) if begun and out.exists() else 0
        if result.kept == result.rows:
            return result
        if result.kept:
            reporter.say(f"Going on after row {result.kept:,} of {result.rows:,}")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, since the system's temporary folder may be held in memory.
        with open_adapter(choice, device, reporter, near=out.parent) as chosen:
            for notice in chosen.check_prompt_format(reporter):
                reporter.notify(notice)
            questions = _spool(data, result.kept, chosen.scratch / "questions.jsonl")
            chosen.worker.ready()
            with out.open("ab") as written:
                written.truncate(size)
                record.parent.mkdir(exist_ok=True)
                record.write_text(json.dumps(job), encoding="utf-8")
                written.write(b"" if size else layout.header)
                _Answering(written, layout, data, result, reporter).run(chosen, questions)
    if contents != _contents(data):
        raise FinesweepError(
            f"{source.path} changed while it was being answered, so {out} may be wrong. Run it with --force"
        )
    if result.unended:
        reporter.notify(unended_notice(result.unended, config.generation.limit))
    return result


def _contents(data: DataConfig) -> list[str]:
    return [file_digest(path) for place in locate(data.train, Tally()) for path in place.files]


def _survey(data: DataConfig, result: Predictions, notices: list[str], reporter: Reporter) -> list[str]:
    """Count the rows, and return their columns. Refuse a file in which no row can be answered."""
    columns: dict[str, None] = {}
    tally = Tally()
    answerable = False
    problem = None
    for result.rows, (record, question) in enumerate(read_prompts(data, data.train, tally), 1):
        columns |= dict.fromkeys(record.values)
        if isinstance(question, BadRecord):
            problem = problem or f"{record.where}: {question}"
        else:
            answerable = True
        if result.rows % 1000 == 0:
            reporter.count("Reading", result.rows)
    if not answerable:
        raise InputError("\n".join([*notices, f"no row can be answered. {problem or 'The file has none.'}"]))
    notices += tally.notices()
    return list(columns)


def _find_written(out: Path, layout: Format, data: DataConfig, result: Predictions) -> int:
    """Count the whole rows that are there, and return where they end. The output is its own checkpoint."""
    with out.open("rb") as file:
        header = file.read(len(layout.header))
        if header != layout.header:
            if layout.header.startswith(header):
                return 0
            raise InputError(f"--out: {out} has been edited: its header differs. {_REPLACE}")
        size = len(header)
        records = (record for record, _ in read_prompts(data, data.train))
        for row in layout.rows(file):
            record = next(records, None)
            if not record or not row.startswith(layout.opening(record.values)):
                raise InputError(f"--out: {out} has been edited: its row {result.kept + 1:,} differs. {_REPLACE}")
            result.kept = result.kept + 1
            size = size + len(row)
    return size


def _spool(data: DataConfig, skip: int, path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for _, question in islice(read_prompts(data, data.train), skip, None):
            if isinstance(question, Conversation):
                file.write(f"{question.to_json()}\n")
    return path


class _Answering:
    """Puts the worker's replies, which are for the good rows only, back among all the rows."""

    def __init__(
        self, file: BinaryIO, layout: Format, data: DataConfig, result: Predictions, reporter: Reporter
    ) -> None:
        self._file = file
        self._layout = layout
        self._result = result
        self._reporter = reporter
        self._rows: Iterator[Row] = islice(read_prompts(data, data.train), result.kept, None)
        self._written = result.kept
        self._replies = 0

    def run(self, chosen: OpenAdapter, questions: Path) -> None:
        def job(size: int) -> protocol.Predict:
            places = {"adapter": str(chosen.adapter), "questions": str(questions)}
            return protocol.Predict(config=chosen.config, skip=self._replies, batch_size=size, **places)

        self._reporter.count("Answering", self._written, self._result.rows)
        ask_in_batches(chosen.worker, job, protocol.Predicted, self._listen)
        self._next_good()
        self._reporter.status(None)

    def _listen(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.Replied):
            for reply in message.replies:
                self._replies += 1
                record = self._next_good()
                if record:
                    self._write(record, reply)
            self._file.flush()
            self._reporter.count("Answering", self._written, self._result.rows)

    def _next_good(self) -> Record | None:
        """Return the next row that can be answered, after writing out the bad rows before it."""
        for record, question in self._rows:
            if isinstance(question, Conversation):
                return record
            self._write(record, protocol.Reply(problem=str(question)))
        return None

    def _write(self, record: Record, reply: protocol.Reply) -> None:
        result = self._result
        if reply.problem:
            result.failed += 1
            if result.failed <= _MOST_PROBLEMS_KEPT:
                result.problems.append(f"{record.where}: {reply.problem}")
            self._reporter.say(f"No answer for {record.where}: {reply.problem}", "warning")
        result.unended += not reply.ended
        ending = self._layout.ending(None if reply.problem else reply.text, reply.problem)
        self._file.write(self._layout.opening(record.values) + ending)
        self._written += 1
