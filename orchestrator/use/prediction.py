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
from engine.config import DataConfig
from engine.data.conversation import Conversation
from engine.data.readers.records import BadRecord, Record, Tally
from engine.data.sources import locate, read_prompts, would_read
from engine.digests import file_digest
from engine.errors import FinesweepError, InputError
from orchestrator.export import winner
from orchestrator.judge.assessment import unended_notice
from orchestrator.judge.batching import ask_in_batches
from orchestrator.judge.files import reading
from orchestrator.report.progress import Progress
from orchestrator.spec.overrides import Overrides
from orchestrator.store.inputs import Inputs, refuse_writing_over
from orchestrator.sweep.stored import StoredSweep
from orchestrator.use.answer_file import ANSWER, Format, format_of, free_name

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
    """Those of the first rows that failed."""


def predict(
    stored: StoredSweep,
    file: str | Path,
    out: Path,
    number: int | None,
    overrides: Overrides,
    force: bool,
    device: str,
    progress: Progress,
) -> Predictions:
    out = out.expanduser().resolve()
    make_format = format_of(out)
    choice = winner.choose(stored, number, overrides, progress, also=("data.encoding",))
    trial, config = choice.trial, choice.config
    source = os.path.abspath(os.path.expanduser(file))
    data, notices = reading(config.data, source, choice.system_prompt.text, answered=False)
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder")
    if would_read(data.train, out):
        raise InputError(f"--out: {out} is the file to answer, or would be read as one of them; name another")
    refuse_writing_over(out, stored.store, Inputs(stored.name, config))
    contents = _contents(data)
    # The job is known by what decides its answers, never by where the input or the model lies.
    job = [stored.id, trial.number, trial.config_digest, config.generation.max_new_tokens, data.encoding, contents]
    if data.system != config.data.system:
        job.append(data.system)
    place = hashlib.sha256(os.fsencode(out)).hexdigest()[:24]
    with stored.store.own(place, "prediction", out.name):
        record = stored.store.root / "predictions" / place
        begun = not force and record.exists() and record.read_text(encoding="utf-8") == json.dumps(job)
        if out.exists() and out.stat().st_size and not (begun or force):
            raise InputError(f"--out: {out} exists, and is not this trial's answers to this file. {_REPLACE}")
        result = Predictions(trial.number, str(out))
        columns = _survey(data, result, notices, progress)
        layout = make_format(columns)
        if ANSWER in columns:
            notices.append(f"The file's own {ANSWER!r} is kept as {free_name(ANSWER, columns, 'given_')!r}")
        for notice in notices:
            progress.note_once(notice)
        size = _find_written(out, layout, data, result) if begun and out.exists() else 0
        if result.kept == result.rows:
            return result
        if result.kept:
            progress.note(f"Going on after row {result.kept:,} of {result.rows:,}")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, since the system's temporary folder may be held in memory.
        with winner.opened(choice, device, near=out.parent) as chosen:
            questions = _spool(data, result.kept, chosen.scratch / "questions.jsonl")
            chosen.worker.ready()
            with out.open("ab") as written:
                written.truncate(size)
                record.parent.mkdir(exist_ok=True)
                record.write_text(json.dumps(job), encoding="utf-8")
                written.write(b"" if size else layout.header)
                _Answering(written, layout, data, result, progress).run(chosen, questions)
    if contents != _contents(data):
        raise FinesweepError(f"{file} changed while it was being answered, so {out} may be wrong. Run it with --force")
    if result.unended:
        progress.note_once(unended_notice(result.unended, config))
    return result


def _contents(data: DataConfig) -> list[str]:
    return [file_digest(path) for place in locate(data.train, Tally()) for path in place.files]


def _survey(data: DataConfig, result: Predictions, notices: list[str], progress: Progress) -> list[str]:
    """Counts the rows, and returns their columns. Refuses a file in which no row can be answered."""
    columns: dict[str, None] = {}
    tally, answerable, problem = Tally(), False, None
    for result.rows, (record, question) in enumerate(read_prompts(data, data.train, tally), 1):
        columns |= dict.fromkeys(record.values)
        if isinstance(question, BadRecord):
            problem = problem or f"{record.where}: {question}"
        else:
            answerable = True
        if result.rows % 1000 == 0:
            progress.count("Reading", result.rows)
    if not answerable:
        raise InputError("\n".join([*notices, f"no row can be answered. {problem or 'The file has none.'}"]))
    notices += tally.notices()
    return list(columns)


def _find_written(out: Path, layout: Format, data: DataConfig, result: Predictions) -> int:
    """Counts the whole rows that are there, and returns where they end. The output is its own checkpoint."""
    with out.open("rb") as file:
        if (header := file.read(len(layout.header))) != layout.header:
            if layout.header.startswith(header):
                return 0
            raise InputError(f"--out: {out} has been edited: its header differs. {_REPLACE}")
        size, records = len(header), (record for record, _ in read_prompts(data, data.train))
        for row in layout.rows(file):
            if not (record := next(records, None)) or not row.startswith(layout.opening(record.values)):
                raise InputError(f"--out: {out} has been edited: its row {result.kept + 1:,} differs. {_REPLACE}")
            result.kept, size = result.kept + 1, size + len(row)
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
        self, file: BinaryIO, layout: Format, data: DataConfig, result: Predictions, progress: Progress
    ) -> None:
        self._file, self._layout, self._result, self._progress = file, layout, result, progress
        self._rows: Iterator[Row] = islice(read_prompts(data, data.train), result.kept, None)
        self._written, self._replies = result.kept, 0

    def run(self, chosen: winner.Winner, questions: Path) -> None:
        def job(size: int) -> protocol.Predict:
            places = {"adapter": str(chosen.adapter), "questions": str(questions)}
            return protocol.Predict(config=chosen.config, skip=self._replies, batch_size=size, **places)

        self._progress.count("Answering", self._written, self._result.rows)
        ask_in_batches(chosen.worker, job, protocol.Predicted, self._listen)
        self._next_good()
        self._progress.status(None)

    def _listen(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.Replied):
            for reply in message.replies:
                self._replies += 1
                if record := self._next_good():
                    self._write(record, reply)
            self._file.flush()
            self._progress.count("Answering", self._written, self._result.rows)

    def _next_good(self) -> Record | None:
        """Writes the bad rows before it."""
        for record, question in self._rows:
            if isinstance(question, Conversation):
                return record
            self._write(record, protocol.Reply(problem=str(question)))
        return None

    def _write(self, record: Record, reply: protocol.Reply) -> None:
        result = self._result
        if reply.problem:
            result.failed += 1
            result.problems += [f"{record.where}: {reply.problem}"] * (result.failed <= _MOST_PROBLEMS_KEPT)
            self._progress.note(f"No answer for {record.where}: {reply.problem}", "yellow")
        result.unended += not reply.ended
        ending = self._layout.ending(None if reply.problem else reply.text, reply.problem)
        self._file.write(self._layout.opening(record.values) + ending)
        self._written += 1
