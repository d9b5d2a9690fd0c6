"""Ollama's Modelfile. Ollama cannot read a Jinja chat template, so the trained one is rewritten in Go's language."""

from dataclasses import dataclass

from engine.config import TrialConfig
from engine.serving import TRIMMED, Serving, Slot, SystemPrompt, TurnFormat
from orchestrator.base.reporter import Notice

FILE = "Modelfile"
_DEFAULT_CONTEXT = 4096
_ESCAPES = {'"': r"\x22", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def _literal(text: str) -> str:
    """Return a Go string.

    It has no quote or line break inside, so it can end neither itself nor the Modelfile's value.
    """
    escaped = (_ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(escaped)}"'


def _quoted(text: str) -> str | None:
    """Return the text in quotes, or None if Ollama would misread it: it has no escapes, and drops unprintables."""
    kept = all(c.isprintable() or c in "\n\t" for c in text) and '"""' not in f'"{text}"'
    return f'"""{text}"""' if kept and text else None


def _action(code: str) -> str:
    return "{{- " + code + " }}"


def _trimmer(slot: Slot) -> str:
    name = "trim"
    if slot.trims_start:
        name += " start"
    if slot.trims_end:
        name += " end"
    return name


def _definition(slot: Slot) -> str:
    """Define a Go template that trims white space. Go has no such function, so it drops a byte and recurses."""
    name = _trimmer(slot)
    spaces = " ".join(map(_literal, TRIMMED))
    ends = []
    if slot.trims_start:
        ends.append(("0 1", "1"))
    if slot.trims_end:
        ends.append(("(len (slice . 1))", "0 (len (slice . 1))"))
    lines = [_action(f'define "{name}"') + _action("if not .")]
    for edge, rest in ends:
        test = f"else if eq (slice . {edge}) {spaces}"
        call = f'template "{name}" (slice . {rest})'
        lines.append("  " + _action(test) + _action(call))
    return "\n".join([*lines, "".join(map(_action, ["else", ".", "end", "end"]))])


def _go_template(turns: TurnFormat, added_start: str, inner_system: str | None) -> str:
    """Return the turn format as a Go template.

    It leaves out `added_start`, which Ollama puts there itself, and writes `inner_system` where a chat has none.
    """
    slots = {(role, previous): slot for role, each in turns.slots.items() for previous, slot in each.items()}
    if inner_system is not None:
        after = slots.get(("user", "system"))
        if after:
            slots["user", ""] = after.model_copy(
                update={"before": slots["system", ""].filled(inner_system) + after.before}
            )
    definitions = {}
    lines = [_action('$previous := ""'), _action("range .Messages")]
    for (role, previous), slot in slots.items():
        content = ".Content"
        if slot.trims_start or slot.trims_end:
            definitions[_trimmer(slot)] = _definition(slot)
            content = f'template "{_trimmer(slot)}" .Content'
        before = _literal(slot.before if previous else slot.before.removeprefix(added_start))
        lines.append("  " + _action(f'if and (eq .Role "{role}") (eq $previous "{previous}")'))
        lines.append("    " + "".join(map(_action, [before, content, "end"])))
    lines += ["  " + _action("$previous = .Role"), _action("end"), _action(_literal(turns.last))]
    return "\n".join([*definitions.values(), *lines])


def context_length(config: TrialConfig) -> int:
    return config.data.eval_cutoff + config.generation.limit


@dataclass(frozen=True)
class Modelfile:
    text: str
    notices: list[Notice]


def _limits(serving: Serving, plain: bool, system_varies: bool) -> list[Notice]:
    notices = []
    if not serving.format and not plain:
        text = "the chat template cannot be rewritten for Ollama, so the Modelfile passes prompts on as they are"
        notices.append(Notice(f"{text}. Render them with chat_template.jinja first, or serve with llama.cpp.", True))
    if serving.misrendered:
        text = f"Ollama's template differs from the trained one for {', and for '.join(serving.misrendered)}"
        notices.append(Notice(f"{text}. llama.cpp and vLLM use the trained one itself.", True))
    if not all(map(_quoted, serving.stops.values())):
        notices.append(Notice("a stop token cannot be written in a Modelfile, so Ollama may not stop at it.", True))
    if system_varies:
        notices.append(
            Notice("The system prompt varied in training, so the Modelfile has none. Send it with each chat.")
        )
    return notices


def modelfile(
    source: str, config: TrialConfig, serving: Serving, system_prompt: SystemPrompt, plain: bool
) -> Modelfile:
    system = system_prompt.text
    quoted = _quoted(system or "")
    template = "{{ .Prompt }}"
    if serving.format:
        template = _go_template(serving.format, serving.bos, None if quoted else system)
    lines = [f"FROM {source}", f'TEMPLATE """{template}"""']
    if quoted and serving.format:
        lines.append(f"SYSTEM {quoted}")
    lines += [f"PARAMETER stop {stop}" for stop in filter(None, map(_quoted, serving.stops.values()))]
    lines += ["# Answers were scored without sampling or a penalty.", "PARAMETER temperature 0"]
    lines.append("PARAMETER repeat_penalty 1")
    if context_length(config) > _DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context_length(config)}")
    return Modelfile("\n".join(lines) + "\n", _limits(serving, plain, system_prompt.varies))
