"""Would today's code train and score a stored trial as the code that ran it did? Resuming and replaying need that."""

import math
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open

from engine import protocol
from engine.config import TrialConfig
from engine.errors import FinesweepError
from orchestrator.results.stored import StoredSweep
from orchestrator.store.identity import losses_agree
from orchestrator.store.records import Trial
from orchestrator.workers.interface import OutOfMemoryError, Worker

# Nothing else that can be swept changes the tokens or the adapted layers.
_FINGERPRINTED_KEYS = ("model.name", "adapter.method", "adapter.targets", "adapter.train_tokens")
_COUNTED_KEYS = ("data.cutoff_len", "train.loss")


class TrainingCheck:
    def __init__(self, stored: StoredSweep, held_out: protocol.DataFile | None, worker: Worker) -> None:
        self._stored = stored
        self._held_out = held_out
        self._worker = worker
        self._found: dict[str, protocol.Fingerprinted] = {}
        self._scored_models: set[str] = set()

    def difference(self, trial: Trial, config: TrialConfig, train: protocol.DataFile) -> str | None:
        """Return what has changed, if anything has. `config` is the trial's, with today's paths."""
        if not trial.counts:  # it never started
            return None
        today = self._today(config, train)
        rescored = self._other_score(trial, today)
        if rescored:
            return rescored
        if not trial.fingerprint:
            return self._difference_without_fingerprint(trial, config, train, today)
        if trial.fingerprint.adapter != today.fingerprint.adapter:
            return "adapter.targets now adapts other layers"
        if trial.fingerprint != today.fingerprint:
            return "its data now becomes other tokens, under this finesweep and these libraries"
        return None

    def _other_score(self, trial: Trial, today: protocol.Fingerprinted) -> str | None:
        """Return how the answers that ranked the trial would now be chosen or read otherwise."""
        scored = [one for one in self._stored.objectives if one.metric.is_generated and one.name in trial.metrics]
        if not scored or trial.state != "complete":
            return None
        if not trial.fingerprint and today.rewrites_answers:
            return "reasoning and tool calls in its answers are now read apart from the text"
        try:
            answers = self._stored.answers(trial)
        except FinesweepError:  # a server's files may be out of reach
            return None
        if not answers:
            return None
        if [answer.reference for answer in answers] != today.references:
            return f"other held-out turns are now scored: {len(answers):,} before, {len(today.references):,} now"
        return None

    def _today(self, config: TrialConfig, train: protocol.DataFile) -> protocol.Fingerprinted:
        settings = config.flat()
        key = repr([train.digest, *(settings[name] for name in (*_FINGERPRINTED_KEYS, *_COUNTED_KEYS))])
        if key not in self._found:
            self._found[key] = self._ask(config, train, with_base_loss=False)
        return self._found[key]

    def _ask(self, config: TrialConfig, train: protocol.DataFile, with_base_loss: bool) -> protocol.Fingerprinted:
        worker = self._worker
        job = protocol.TakeFingerprint(
            config=worker.put_config(config),
            train=worker.put_data(train),
            held_out=worker.put_data(self._held_out) if self._held_out else None,
            with_base_loss=with_base_loss,
        )
        return worker.ask(job, protocol.Fingerprinted)

    def _difference_without_fingerprint(
        self, trial: Trial, config: TrialConfig, train: protocol.DataFile, today: protocol.Fingerprinted
    ) -> str | None:
        """Compare by what formats 1 and 2 did record: the count of tokens, the adapter, and the base model's loss."""
        assert trial.counts
        if trial.counts.tokens != today.counts.tokens:
            return f"its data now becomes other tokens: {trial.counts.tokens:,} before, {today.counts.tokens:,} now"
        if today.prints_date and not trial.config.model.template_date:
            return "its chat template prints the date, which was not pinned then"
        hidden = [token for token in today.facts.tokens.visible if token.startswith(("<|", "<｜"))]
        if hidden and config.generation.examples:
            return f"its generated answers lacked {', '.join(hidden)}, which they now hold"
        saved = self._saved_lora_parameters(trial)
        planned = sum(
            config.adapter.rank * (one.inputs + one.outputs) * one.count for one in today.facts.targets(config.adapter)
        )
        if saved and saved != planned and not config.adapter.init_from:
            return f"adapter.targets now adapts other layers: {saved:,} parameters before, {planned:,} now"
        return self._other_base_loss(trial, config, train)

    def _saved_lora_parameters(self, trial: Trial) -> int:
        """Return the size of the low-rank matrices in the trial's adapter, or 0 if it has none."""
        if trial.state != "complete":
            return 0
        with TemporaryDirectory() as downloads:
            folder = self._stored.artifact(trial, "adapter", Path(downloads))
            if not folder:
                return 0
            with safe_open(folder / "adapter_model.safetensors", framework="numpy") as file:
                names = [name for name in file.keys() if re.search(r"\.lora_[AB]\.", name)]  # noqa: SIM118
                return sum(math.prod(file.get_slice(name).get_shape()) for name in names)

    def _other_base_loss(self, trial: Trial, config: TrialConfig, train: protocol.DataFile) -> str | None:
        before = trial.metrics.get("base_eval_loss")
        if before is None or config.model.name in self._scored_models:
            return None
        try:
            today = self._ask(config, train, with_base_loss=True)
        except OutOfMemoryError:  # the trial itself will fail here, and say why
            return None
        self._scored_models.add(config.model.name)
        if today.base_loss is None or losses_agree(today.base_loss, before, config, today.facts):
            return None
        return f"the base model's held-out loss was {before:.4f}, and is now {today.base_loss:.4f}"
