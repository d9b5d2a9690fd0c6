"""Turns the records of one source into conversations, and counts what it leaves out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine.config import DataConfig, SourceOptions
from engine.data import cells, choices, names, pairs, shapes
from engine.data.conversation import Conversation, Turn
from engine.data.feedback import is_good, marked, unheeded
from engine.data.layouts import Layout, Layouts
from engine.data.message_rows import gathered
from engine.data.readers.records import BadRecord, Record, Tally, fold, is_filled, listed, text_of
from engine.data.rows import Row
from engine.data.shapes import Shape
from engine.data.turns import TurnReader, tools_of
from engine.data.whole_file import Records, WholeFile
from engine.errors import InputError

_TURN_COLUMNS = {shape.needs[0] for shape in shapes.SHAPES if shape.kind == "turns"}
_PLACEHOLDER = re.compile(r"\{\{ ?[^\W\d][\w .-]{1,40}\}\}")
_PAIR = "pairs; supervised training takes the chosen answer, and only a preference train.loss uses the rejected one"
_NO_LABEL = 'no label to train on; to read the texts as documents, give the source `columns: {{{}: ""}}`'


class Converter:
    def __init__(self, config: DataConfig, options: SourceOptions, tally: Tally, keep_bad: bool = False) -> None:
        self.layouts = Layouts(config, options)
        self._templates = self.layouts.templates
        self._turns = TurnReader(options.columns, options.roles)
        self._group_by = config.group_by
        self._tally = tally
        self._keep_bad = keep_bad
        response = self._templates.get("response")
        for name in filter(names.is_bad_answer, response.columns if response else ()):
            tally.remark(f"data.response trains on the column {name!r}, whose name suggests a bad answer")

    def conversations(self, records: Records) -> Iterator[Conversation]:
        """Yield the conversations of one file. A record with nothing to train on is counted."""
        first = next(records(Tally()), None)
        fitting = self.layouts.of(tuple(first.values)).shapes if first else []
        if fitting and fitting[0].kind == "message rows":
            records = partial(self._gathered, records, fitting[0])
        file = WholeFile(records, self.layouts)
        for record in records(self._tally):
            try:
                if record.problem:
                    raise BadRecord(record.problem)
                conversation = self._convert(record, file)
            except BadRecord as error:
                raise InputError(f"{record.where}: {error}") from None
            if conversation:
                conversation.record.update(record.values)
                yield conversation

    def _gathered(self, records: Records, shape: Shape, tally: Tally) -> Iterator[Record]:
        return gathered(records(tally), self.layouts, shape)

    def prompt(self, record: Record) -> Conversation:
        """Return the turns to answer, less any answer that the record has. Raise `BadRecord`."""
        if record.problem:
            raise BadRecord(record.problem)
        layout = self.layouts.of(tuple(record.values))
        row = Row(record.values, layout.columns)
        shape = self._shape(row, layout)
        if shape and shape.kind == "pair":
            messages, _, _ = self._pair(row, shape)
        elif "prompt" in self._templates and not shape:
            messages = self._asked(row, None, "response" not in self._templates)
        elif name := layout.prompt_name(row, shape):
            messages = self._asked(row, name, context=shape.context if shape else None)
            if messages and name not in _TURN_COLUMNS and choices.options_of(row):
                messages[-1]["content"] = choices.with_options(messages[-1]["content"], row)
        else:
            raise BadRecord(
                f"none of the columns ({listed(row.values)}) is a prompt. Name one {listed(shapes.PROMPT_NAMES)}."
            )
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise BadRecord("the prompt is empty")
        conversation = self._framed(messages, row, own=not {"prompt", "response"} <= self._templates.keys())
        failed = row.error_read()
        if failed:
            raise BadRecord(f"the column {failed[:60]!r} has the spreadsheet error {row.values[failed]}")
        return conversation

    def _convert(self, record: Record, file: WholeFile) -> Conversation | None:
        tally = self._tally
        where = record.where
        layout = self.layouts.of(tuple(record.values))
        row = Row(record.values, layout.columns)
        if self._is_unlabelled(row, layout, file):
            tally.skip("the label -1 means that it has no label; if -1 is a class, give the classes names", where)
            return None
        conversation = self._conversation(row, layout, file) if record.values else None
        if conversation and not (conversation.plain or conversation.rejected):
            conversation = marked(conversation, row, layout.mark_names, file.are_marks, self._keep_bad)
        failed = row.error_read()
        if failed:
            tally.skip(f"the column {failed[:60]!r} has the spreadsheet error {row.values[failed]}", where)
            return None
        if conversation is None:
            shape = self._shape(row, layout)
            labelled = shape and shape.kind == "labelled"
            tally.skip(_NO_LABEL.format(shape.needs[1]) if shape and labelled else "no answer to train on", where)
            return None
        if conversation.bad and not self._keep_bad:
            tally.skip("marked as a bad answer, which only train.loss: kto learns from", where)
            return None
        if self._group_by:
            conversation = replace(conversation, group=text_of(row.take_column(self._group_by)).strip())
            tally.saw(layout.columns.keys)
        texts = [message["content"] for message in conversation.messages]
        if any("{{" in text and _PLACEHOLDER.search(text) for text in texts):
            row.notes.append("with a placeholder such as {{name}}, which is trained as it is written")
        for note in dict.fromkeys(row.notes):
            tally.note(note, where)
        for key, value in row.unread():
            if not (isinstance(value, str) and value in texts):  # a copy of what was read
                tally.unread(f"the column {key[:60]!r}", where)
                conversation.unread.append(key)
            if not conversation.plain:
                doubt = unheeded(key, value, layout.mark_names)
                if doubt:
                    tally.note(doubt, where)
        for key in dict.fromkeys(row.unread_in_turns):
            tally.unread(f"the {key[:60]!r} of a turn", where)
        return conversation

    def _is_unlabelled(self, row: Row, layout: Layout, file: WholeFile) -> bool:
        template = self._templates.get("response")
        if template and len(template.columns) == 1 and "label" in names.words(template.columns[0]):
            name = template.columns[0]
        elif not template and layout.shapes and layout.shapes[0].kind == "labelled":
            name = layout.shapes[0].needs[1]
        else:
            return False
        return text_of(row.take_column(name)).strip() in ("-1", "-1.0") and file.has_other_classes(name)

    def _shape(self, row: Row, layout: Layout) -> Shape | None:
        """Return the first of the shapes that the columns allow which this row's cells bear out."""
        for shape in layout.shapes:
            if shape.by_cells and not self._turns.holds_conversation(row.peek(shape.needs[0])):
                continue
            if shape.kind == "message rows" or (shape.kind == "choices" and not choices.options_of(row)):
                continue
            optional = shape.kind == "pair" and shape is not layout.shapes[-1]
            if optional and (not row.first_filled(shape.needs) or isinstance(row.peek(shape.needs[0]), bool)):
                continue
            return shape
        return None

    def _conversation(self, row: Row, layout: Layout, file: WholeFile) -> Conversation | None:
        shape = self._shape(row, layout)
        if shape is None and "response" not in self._templates:
            raise BadRecord(self.layouts.no_shape(layout.columns.keys))
        if shape is shapes.TEXT or (shape is None and self._templates.keys() == {"response"}):
            return self._document(row)
        rejected: list[Turn] | None
        if shape and shape.kind == "pair":
            messages, answer, rejected = self._pair(row, shape)
        else:
            if shape and shape.kind == "turns":
                messages = self._turns.messages(row.take(shape.needs[0]), row)
                answer = messages[-1:]
            elif shape and shape.kind == "choices":
                messages = self._quiz(row, shape, file)
                answer = messages[-1:]
            else:
                name, context = (shape.needs[0], shape.context) if shape else (None, None)
                messages = self._asked(row, name, bool(shape), context)
                messages += (answer := self._answer(row, shape, bool(messages)))
            rejected = self._rejected_beside(row, layout, shape)

        end = max((index + 1 for index, message in enumerate(messages) if _is_answer(message)), default=0)
        if not end or (shape and shape.kind == "pair" and not any(map(_is_answer, answer[-1:]))):
            return None
        worse = None
        if end < len(messages):
            row.notes.append("without the turns after the last answer")
        if rejected is not None:
            worse = pairs.worse_answer(messages[:end], answer, rejected, row)
            if worse:
                row.notes.append(_PAIR)
        if all(message["role"] != "user" for message in messages[:end]):
            row.notes.append("an answer with no prompt")
        conversation = self._framed(messages[:end], row, own=bool(shape))
        return replace(conversation, rejected=worse) if worse else conversation

    def _quiz(self, row: Row, shape: Shape, file: WholeFile) -> list[Turn]:
        *earlier, question = self._asked(row, shape.needs[0]) or [{"role": "user", "content": ""}]
        asked = [*earlier, question | {"content": choices.with_options(question["content"], row)}]
        answer = text_of(row.take(shape.needs[1]))
        if choices.is_unanswered(answer):
            return asked
        return [*asked, {"role": "assistant", "content": choices.letter_of(answer, row, file.answer_key)}]

    def _document(self, row: Row) -> Conversation | None:
        text = self._filled("response", row)
        if text is None:
            text = text_of(row.take("text"))
        if not text.strip():
            return None
        if "system" in self._templates or any(row.unread()):
            row.notes.append("as plain text, with no prompt or system prompt")
        return Conversation([{"role": "assistant", "content": text}], plain="document")

    def _asked(self, row: Row, name: str | None, own: bool = True, context: str | None = None) -> list[Turn]:
        """Return the turns before the answer.

        `name` is the prompt's column. With `own`, the history and context columns beside it are read too.
        """
        if name in _TURN_COLUMNS and "prompt" not in self._templates:
            return self._turns.messages(row.take(name), row)
        messages = []
        if own and "history" in row.columns.names:
            messages = cells.history_of(row.take("history"))
        text = self._filled("prompt", row)
        if text is None:
            value = row.take(name) if name else None
            others = [other for other in shapes.CONTEXT_NAMES if other in row.columns.names and other != name]
            others.sort(key=lambda other: other != context)
            if own:
                turns = self._turns.in_cell(value, row)
                if turns:
                    asking = [turn for turn in turns if turn["role"] == "user"]
                    if asking:
                        asking[-1]["content"] = _with_context(asking[-1]["content"], row, others, None)
                    return messages + turns
            text = _with_context(cells.plain_text(value, row), row, others if own else [], context)
        # After history, an empty turn keeps the alternation.
        if text.strip() or messages:
            return [*messages, {"role": "user", "content": text}]
        return []

    def _answer(self, row: Row, shape: Shape | None, prompted: bool) -> list[Turn]:
        text = self._filled("response", row)
        if shape and text is None:
            value = row.take(shape.needs[1])
            if shape.kind == "spans" or cells.spans_of(value) is not None:
                text = cells.first_answer(value, row)
            elif turns := self._turns.in_cell(value, row, answer=prompted):
                return turns
            else:
                text = cells.plain_text(value, row)
                is_list = isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
                if is_list and shape.kind != "labelled":
                    row.notes.append("with a list of texts for an answer, all of which is trained as JSON")
        if (text or "").strip() or prompted:
            return [{"role": "assistant", "content": text or ""}]
        return []

    def _pair(self, row: Row, shape: Shape) -> tuple[list[Turn], list[Turn], list[Turn]]:
        """Return the conversation with the chosen answer, and the turns of each of the two cells."""
        name = row.first_filled(name for name in shapes.PROMPT_NAMES if name != "contents" or self._is_vertex(row))
        prompt = self._asked(row, name)
        chosen, rejected = (self._reply(row, name) for name in shape.needs)
        if len(chosen) == 1 and len(rejected) <= 1:
            texts = [turns[0]["content"] if turns else "" for turns in (chosen, rejected)]
            whole = pairs.transcript(texts[0])
            if whole:
                chosen = whole
                rejected = pairs.transcript(texts[1]) or rejected
            elif not prompt and name is None and self.layouts.lacks_prompt(row):
                prompt, chosen, rejected = pairs.without_prompt(row, *texts)
        return pairs.with_chosen(prompt, chosen, row), chosen, rejected

    def _is_vertex(self, row: Row) -> bool:
        return self._turns.holds(row.peek("contents"))

    def _reply(self, row: Row, name: str) -> list[Turn]:
        value = row.take(name)
        if not is_filled(value):
            return []
        return self._turns.in_cell(value, row) or [{"role": "assistant", "content": cells.plain_text(value, row)}]

    def _rejected_beside(self, row: Row, layout: Layout, shape: Shape | None) -> list[Turn] | None:
        """Return a rejected answer beside an ordinary one. A column `rejected` of true and false is something else."""
        if row.columns.names.isdisjoint(shapes.REJECTED_NAMES):
            return None
        template = self._templates.get("response")
        # Whoever picks one column out of a pair, for supervised training, gets just that.
        picked = template is not None or (shape is not None and shape.needs[-1] in row.columns.renamed)
        name = row.first_filled(layout.rejected_names(named_only=picked and not self._keep_bad))
        if name is None or (template and len(template.columns) != 1):
            return None
        of_a_pair = name != "rejected" or name in row.columns.renamed or row.columns.names & shapes.CHOSEN_NAMES
        if isinstance(row.peek(name), bool) or not (of_a_pair or is_good(row.peek(name)) is None):
            return None
        if template:
            return [{"role": "assistant", "content": template.fill([text_of(row.take(name))])}]
        return self._reply(row, name)

    def _framed(self, messages: list[Turn], row: Row, own: bool) -> Conversation:
        """Return the conversation with its system prompt and tools."""
        if all(message["role"] != "system" for message in messages):
            system = self._system(row, own)
            if system.strip():
                messages.insert(0, {"role": "system", "content": system})
        name = row.first_filled(shapes.TOOL_NAMES) if own else None
        return Conversation(messages, tools_of(row.take(name)) if name else row.tools)

    def _system(self, row: Row, own: bool) -> str:
        template = self._templates.get("system")
        # A template that uses the record's own system prompt is meant to wrap it.
        wraps = template is not None and not set(shapes.SYSTEM_NAMES).isdisjoint(map(fold, template.columns))
        if own and not wraps:
            name = row.first_filled(shapes.SYSTEM_NAMES)
            if name:
                return cells.system_text(row.take(name), row)
        return self._filled("system", row) or ""

    def _filled(self, key: str, row: Row) -> str | None:
        template = self._templates.get(key)
        if template is None:
            return None
        texts = row.cells(template)
        for at, text in enumerate(texts):
            if key == "response" and cells.spans_of(text) is not None:
                texts[at] = cells.first_answer(text, row)
            elif self._turns.holds(text):
                row.notes.append("with messages in a template, which are trained as JSON text")
        # The fixed words around an empty cell are not an answer.
        if key == "response" and texts and not "".join(texts).strip():
            return ""
        return template.fill(texts)


def _is_answer(message: Turn) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0 and pairs.has_answer(message)


def _with_context(prompt: str, row: Row, among: list[str], always: str | None) -> str:
    for name in among:
        context = text_of(row.take(name))
        if context.strip():
            if name != always and (not is_filled(context) or (len(context.split()) > 3 and context.strip() in prompt)):
                continue
            prompt = "\n".join(filter(None, (prompt, context)))
    return prompt
