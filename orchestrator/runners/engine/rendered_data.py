"""A data file as one model's chat template renders it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from engine import protocol
from engine.config import ModelConfig, nest
from engine.data.conversation import Conversation
from engine.errors import InputError
from orchestrator.runners.engine.preflight import counted_remarks
from orchestrator.spec.loading import read_changes
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.paths import absolute
from orchestrator.workers.local_pool import temporary_pool

_KEYS = (
    *("model.chat_template", "model.template_options", "model.template_date"),
    *("model.revision", "model.trust_remote_code", "adapter.train_tokens"),
)


def model_named(name: str, overrides: Overrides) -> ModelConfig:
    refusal = f"only these keys decide the text: {', '.join(_KEYS)}"
    changes = read_changes(overrides, lambda key: None if key in _KEYS else refusal)
    if not name.strip():
        raise InputError("--model: give a Hub id or a folder")
    tokens = changes.pop("adapter.train_tokens", ())
    return ModelConfig(name=absolute("model.name", name, Path.cwd()), tokens=tokens, **nest(changes).get("model", {}))


def rendered_lines(conversations: Iterable[Conversation], model: ModelConfig, notices: list[str]) -> Iterator[str]:
    """Yield a line of JSON for each example. `notices` is filled before the first."""
    with temporary_pool(["cpu"]) as (pool, scratch):
        with (scratch / "data").open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{conversation.to_json()}\n" for conversation in conversations)
        job = protocol.Show(model=model, tokens=model.tokens, data=str(scratch / "data"))
        shown = pool.first().ask(job, protocol.Shown)
        notices += [*shown.notices, *counted_remarks(shown.remarks)]
        pool.first().fetch(shown.path, scratch / "shown")
        with (scratch / "shown").open(encoding="utf-8", newline="\n") as lines:
            yield from lines
