"""A data file as one model's chat template renders it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from engine import protocol
from engine.config import ModelConfig, nest
from engine.data.conversation import Conversation
from engine.errors import InputError
from orchestrator.spec.loading import parse_overrides
from orchestrator.spec.paths import absolute
from orchestrator.sweep.rendering import counted_remarks
from orchestrator.workers.temporary import temporary_pool

_KEYS = (
    *("model.chat_template", "model.template_options", "model.template_date"),
    *("model.revision", "model.trust_remote_code", "adapter.train_tokens"),
)


def model_named(name: str, overrides: list[str]) -> ModelConfig:
    changes = parse_overrides(overrides)
    if other := [key for key in changes if key not in _KEYS]:
        raise InputError(f"--set {other[0]}: only these keys decide the text: {', '.join(_KEYS)}")
    if not name.strip():
        raise InputError("--model: give a Hub id or a folder")
    tokens = changes.pop("adapter.train_tokens", ())
    return ModelConfig(name=absolute("model.name", name, Path.cwd()), tokens=tokens, **nest(changes).get("model", {}))


def rendered_lines(conversations: Iterable[Conversation], model: ModelConfig, notices: list[str]) -> Iterator[bytes]:
    """A line of JSON for each example. `notices` is filled before the first."""
    with temporary_pool(["cpu"]) as (pool, scratch):
        with (scratch / "data").open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{conversation.to_json()}\n" for conversation in conversations)
        job = protocol.Show(model=model, tokens=model.tokens, data=str(scratch / "data"))
        shown = pool.first().ask(job, protocol.Shown)
        notices += [*shown.notices, *counted_remarks(shown.remarks)]
        pool.first().fetch(shown.path, scratch / "shown")
        with (scratch / "shown").open("rb") as lines:
            yield from lines
