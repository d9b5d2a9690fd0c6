"""Version 1 of the rendering, faults and all. Nothing is trained with it: it tells which old sweeps are unaffected."""

import os
from typing import Any

from engine.data.chat import Chat, Rendered, context_spans
from engine.data.conversation import Conversation, Turn
from engine.data.cutting import ANSWER, CLOSING
from engine.data.templates.formalities import Form, answer_text, system_as_user, tools_as_text
from engine.data.templates.template import say


class FirstChat(Chat):
    rendering = 1

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._encoder.greedy, self.template.takes_text = [], True
        exchange = [say("system", "RULES"), say("user", "QUESTION"), say("assistant", "REPLY")]
        self._takes_system = self.template.shows(["RULES"], exchange)
        self.end_of_turn = next(iter(self.template.closers), self.end_of_turn)

    def render(self, conversation: Conversation, last_turn_only: bool = False) -> list[Rendered]:
        if conversation.plain:
            return super().render(conversation)
        form = Form(conversation.messages, conversation.tools)
        if form.uses_tools and not self.template.takes_tools:
            thoughtless = [{key: m[key] for key in m.keys() - {"reasoning_content"}} for m in form.messages]
            form = tools_as_text(Form(thoughtless, form.tools))
        messages = (form if self._takes_system else system_as_user(form)).messages
        texts: list[Rendered] = []
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for turn in turns[-1:] if last_turn_only else turns:
            text, start, end = self._through(messages[: turn + 1], form.tools)
            if not texts or not text[:start].startswith(texts[-1].text):
                texts.append(Rendered("", context_spans(text[:start], messages[:turn])))
            texts[-1].text = text
            texts[-1].spans += [(start, end, ANSWER), (end, len(text), CLOSING)]
            texts[-1].answer_bytes += len(answer_text(messages[turn]).encode())
        return texts

    def _through(self, messages: list[Turn], tools: Any) -> tuple[str, int, int]:
        """The text through the last turn's end-of-turn token, and where that turn's answer starts and ends."""
        text, content = self.template.render(messages, tools), messages[-1]["content"].strip()
        start = max(text.rfind(content), 0)
        if len(messages) > 1:
            prompt = self.template.render(messages[:-1], tools, prompt=True)
            common = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
            is_hidden = common < len(prompt) and content in text and content not in text[common:]
            start = min(common, start) if is_hidden else common
        if not self.template.closers:
            return text + self.end_of_turn, start, len(text)
        if (end := text.rfind(self.end_of_turn, start)) < 0:
            return text.rstrip(), start, len(text.rstrip())
        return text[: end + len(self.end_of_turn)], start, end
