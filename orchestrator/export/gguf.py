"""A merged model as a GGUF file, checked in llama.cpp before and after it is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.config import TrialConfig
from engine.errors import FinesweepError, InputError
from engine.protocol import Exported
from orchestrator.base.reporter import Notice, Reporter
from orchestrator.export.agreement import Agreement, compare
from orchestrator.export.gguf_template import templates_as_trained
from orchestrator.export.llama_cpp import LlamaCpp
from orchestrator.metrics.table import Metric

TYPES = ("f16", "q8_0", "q4_k_m")
_TOLERANCE = 0.02
_TOKENS_REMEDY = "Send it token ids from the exported tokenizer to get the scored answers."


def known_type(given: str) -> str:
    if given.lower() not in TYPES:
        raise InputError(f"--gguf: {given!r} is not one of {', '.join(TYPES)}")
    return given.lower()


@dataclass(frozen=True)
class Gguf:
    file: Path
    notices: list[Notice]
    agreements: list[Agreement]
    losses: dict[str, float | None]
    """The loss on the first tokens of the right answers: of the `merged` model, and of each type in llama.cpp."""


@dataclass(frozen=True)
class GgufWriter:
    tools: LlamaCpp
    kind: str
    metrics: Sequence[Metric]
    config: TrialConfig
    system_prompt: str | None
    reporter: Reporter

    def write(self, merged: Path, name: str, result: Exported, scratch: Path) -> Gguf:
        serving = result.serving
        tokens = result.facts.tokens
        self.reporter.status("Converting with llama.cpp")
        source = scratch / "converted.gguf"
        with templates_as_trained(merged, self.config.model, self.system_prompt, serving.takes_system):
            self.tools.convert(merged, name, source)
        if tokens.visible:
            self.tools.reveal_tokens(source, [tokens.ids[token] for token in tokens.visible])
        losses = {"merged": serving.probes_loss}
        agreements = []
        sizes = []
        for kind in dict.fromkeys(["f16", self.kind]):
            self.reporter.status(f"Checking {kind} in llama.cpp")
            file = scratch / f"model-{kind}.gguf"
            self.tools.quantize(source, kind, file, serving)
            source.unlink()
            source = file
            served = self.tools.ask(file, serving.probes, self.config, self.system_prompt)
            if kind == "f16":
                _refuse_another_model(served.loss, serving.probes_loss)
            losses[kind] = served.loss
            sizes.append(file.stat().st_size)
            agreements.append(compare(f"llama.cpp ({kind})", serving.probes, served, self.metrics))
        notices = [notice for agreement in agreements for notice in agreement.notices(_TOKENS_REMEDY)]
        return Gguf(source, notices + self._cost(losses, sizes[-1] / sizes[0]), agreements, losses)

    def _cost(self, losses: dict[str, float | None], size: float) -> list[Notice]:
        merged = losses["merged"]
        half = losses["f16"]
        final = losses[self.kind]
        if merged is None or half is None or final is None:
            return [Notice("The loss in llama.cpp is not known: no token of the right answers is a whole character.")]
        notices = [Notice(f"The loss on those questions is {half:.4f} in llama.cpp (f16), and {merged:.4f} before it.")]
        if self.kind != "f16":
            cost = f"Quantizing to {self.kind} changes it by {final - half:+.4f}, to {final:.4f}"
            notices.append(Notice(f"{cost}, in a file of {size:.0%} the size."))
        return notices


def _refuse_another_model(loss: float | None, expected: float | None) -> None:
    if loss is not None and expected is not None and not abs(loss - expected) <= _TOLERANCE * max(1, expected):
        raise FinesweepError(
            f"Converted to f16, the model scores {loss:.4f} in llama.cpp, and {expected:.4f} before it. "
            "Nothing was exported. A newer llama.cpp may know this model better; --merged does without it."
        )
