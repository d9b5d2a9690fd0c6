"""Ollama's Modelfile. Ollama cannot read a Jinja chat template, so the trained one is rewritten in Go's language."""

from dataclasses import dataclass

from engine.config import TrialConfig
from engine.data.columns import Template
from engine.serving import TRIMMED, Serving, TurnFormat
from orchestrator.export.notes import Note

FILE = "Modelfile"
_DEFAULT_CONTEXT = 4096


def _literal(text: str) -> str:
    """A Go string. It has no quote or line break inside, so it can end neither itself nor the Modelfile's value."""
    escaped = (c if c.isprintable() and c not in '"\\' else "\\n" if c == "\n" else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'


def _quoted(text: str) -> str | None:
    """None where Ollama would read other text: it has no escapes, and drops what it cannot print."""
    kept = all(c.isprintable() or c in "\n\t" for c in text) and '"""' not in f'"{text}"'
    return f'"""{text}"""' if kept and text else None


# Go's templates have no function that trims.
_SPACES = " ".join(map(_literal, TRIMMED))
_TRIM = f"""{{{{- define "trim" }}}}{{{{ if . }}}}{{{{ $last := len (slice . 1) }}}}
{{{{- if eq (slice . 0 1) {_SPACES} }}}}{{{{ template "trim" (slice . 1) }}}}
{{{{- else if eq (slice . $last) {_SPACES} }}}}{{{{ template "trim" (slice . 0 $last) }}}}
{{{{- else }}}}{{{{ . }}}}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"""


def _action(code: str) -> str:
    return "{{- " + code + " }}"


def _go_template(turns: TurnFormat, added_start: str, inner_system: str | None) -> str:
    """Leaves out `added_start`, which Ollama puts there itself, and writes `inner_system` where a chat has none."""
    before = {role: dict(gaps) for role, gaps in turns.before.items()}
    if inner_system is not None:
        opening = turns.render([{"role": "system", "content": inner_system}, {"role": "user", "content": ""}])
        before["user"][""] = opening.removesuffix(turns.last) if opening else before["user"][""]
    lines = [_TRIM] * bool(turns.trimmed) + [_action('$previous := ""'), _action("range .Messages")]
    for role, gaps in before.items():
        lines.append(_action(f'if eq .Role "{role}"'))
        for previous, gap in gaps.items():
            text = _literal(gap if previous else gap.removeprefix(added_start))
            lines.append("  " + _action(f'if eq $previous "{previous}"') + "{{ " + text + " }}{{ end }}")
        lines.append("  " + _action('template "trim" .Content' if role in turns.trimmed else ".Content"))
        lines += ["  " + _action("$previous = .Role"), _action("end")]
    return "\n".join([*lines, _action("end"), _action(_literal(turns.last))])


def system_prompt(config: TrialConfig, serving: Serving) -> tuple[str | None, bool]:
    """The one that every example had, and whether they had different ones instead."""
    if config.data.system is not None:
        template = Template.parse(config.data.system, "data.system")
        return (None, True) if template.columns else (template.fill([]) or None, False)
    prompts = serving.system_prompts or [None]
    return (None, True) if len(prompts) > 1 else (prompts[0], False)


def context_length(config: TrialConfig) -> int:
    return (config.data.eval_cutoff_len or config.data.cutoff_len) + config.generation.max_new_tokens


@dataclass(frozen=True)
class Modelfile:
    text: str
    notes: list[Note]


def _limits(serving: Serving, plain: bool, system_varies: bool) -> list[Note]:
    notes = []
    if not serving.format and not plain:
        text = "the chat template cannot be rewritten for Ollama, so the Modelfile passes prompts on as they are"
        notes.append(Note(f"{text}. Render them with chat_template.jinja first, or serve with llama.cpp.", True))
    if serving.misrendered:
        text = f"Ollama's template differs from the trained one for {', and for '.join(serving.misrendered)}"
        notes.append(Note(f"{text}. llama.cpp and vLLM use the trained one itself.", True))
    if system_varies:
        notes.append(Note("The system prompt varied in training, so the Modelfile has none. Send it with each chat."))
    return notes


def modelfile(source: str, config: TrialConfig, serving: Serving, plain: bool, adds_bos: bool) -> Modelfile:
    """`adds_bos`: Ollama will itself put the start token before each prompt."""
    system, varies = system_prompt(config, serving)
    quoted = _quoted(system or "")
    if serving.format:
        template = _go_template(serving.format, serving.bos * adds_bos, None if quoted else system)
    else:
        template = _action(_literal(serving.bos * (plain and not adds_bos))) + "{{ .Prompt }}"
    lines = [f"FROM {source}", f'TEMPLATE """{template}"""', *[f"SYSTEM {quoted}"] * bool(quoted and serving.format)]
    lines += [f"PARAMETER stop {stop}" for stop in filter(None, map(_quoted, serving.stops.values()))]
    lines += ["# Answers were scored without sampling or a penalty.", "PARAMETER temperature 0"]
    lines.append("PARAMETER repeat_penalty 1")
    if context_length(config) > _DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context_length(config)}")
    return Modelfile("\n".join(lines) + "\n", _limits(serving, plain, varies))
