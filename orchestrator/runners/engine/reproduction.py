"""Making a stored trial runnable on this machine, and proving that its model and data are the original's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine import protocol
from engine.config import ModelConfig, TrialConfig, nest
from engine.data.mixing import prepare_trial
from engine.data.split import PreparedData
from engine.data.wording import WORDING_KEYS
from engine.errors import InputError
from engine.files import file_digest
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.training_data import split_of
from orchestrator.results.held_out import held_out_digest, held_out_file
from orchestrator.results.stored import TRUST, StoredSweep
from orchestrator.runners.engine.fingerprint import TrainingCheck
from orchestrator.runners.engine.preflight import Preflight, cut_as_text, run_preflight
from orchestrator.spec.paths import keeping_options
from orchestrator.spec.schema import Spec
from orchestrator.spec.settings import why_unsweepable
from orchestrator.spec.values import own_reasons
from orchestrator.store.identity import DATA_LOCATION_KEYS, FOLDER_KEYS, config_digest, may_change
from orchestrator.store.older_formats import reading_hint
from orchestrator.store.records import Trial
from orchestrator.workers.interface import Worker

_ELSEWHERE = "If the sweep's data lies elsewhere, pass --set data.train=PATH, and data.eval and data.test likewise"


def why_not_in_a_replay(key: str) -> str | None:
    if key.partition(".")[0] not in TrialConfig.model_fields:
        if key == "tracking.uri":
            hint = "pass --tracking URI"
        else:
            hint = "a replay changes only a trial's settings"
        return f"that belongs to the sweep; {hint}"
    decides_text = key.startswith(("data.", "model.chat_template", "model.template_"))
    is_fixed = decides_text and key not in DATA_LOCATION_KEYS and why_unsweepable(key)
    if is_fixed or key in ("adapter.train_tokens", *WORDING_KEYS):
        return (
            "it changes what is scored, so a replay could not be compared with its original. Run a new sweep for that"
        )
    return None


class Reproduction:
    """An original with the user's changes. Creating one checks all that needs no worker."""

    def __init__(self, original: Trial, given: Mapping[str, Any], stored: StoredSweep, reporter: Reporter) -> None:
        self.original = original
        self._stored = stored
        self._reporter = reporter
        before = original.config.flat()
        stored.refuse_unasked_code(original, given)
        for key in given.keys() - before.keys():
            raise InputError(f"--set {key}: trial {original.number} has no such setting")
        values = {key: keeping_options(value, before[key]) for key, value in given.items()}
        located = {key: value for key, value in values.items() if may_change(key)}
        start = original.config.adapter.init_from
        if start and not Path(start).is_dir():  # the split may depend on it
            located["adapter.init_from"] = values.get("adapter.init_from", start)
        self._data = self._original_data(_changed(original.config, located))
        moved = self._moved_folders({key: values[key] for key in FOLDER_KEYS if key in values})
        self._changed_keys = [key for key in values if key not in (*DATA_LOCATION_KEYS, TRUST, *moved)]
        if "model.name" in self._changed_keys and values["model.name"] != before["model.name"]:
            values.setdefault("model.revision", None)
        self.config = _changed(original.config, values)

    @property
    def training_examples(self) -> int:
        """How many the original had, without those of `data.mix`."""
        with (self._data.unmixed or self._data.train).open("rb") as lines:
            return sum(1 for _ in lines)

    def _original_data(self, config: TrialConfig) -> PreparedData:
        # A supervised trial's data has the bad answers too if others in its sweep needed them.
        stored = self._stored
        reading = partial(self._reporter.count, "Reading")
        self._split = split_of(stored, config, self._reporter)
        read = partial(prepare_trial, config.data, stored.store.cache, reading, split=self._split)
        self._keep_bad = any(trial.config.train.loss != "sft" for trial in stored.trials)
        try:
            found = read(keep_bad=self._keep_bad)
            if found.digest != self.original.data_digest and not self._keep_bad:
                with_bad = read(keep_bad=True)
                self._keep_bad = with_bad.digest == self.original.data_digest
                found = with_bad if self._keep_bad else found
        except InputError as error:
            raise InputError(f"{error}\n{_ELSEWHERE}") from None
        if found.digest != self.original.data_digest:
            raise InputError(
                f"this is not the data that trial {self.original.number} ran on: its digest is {found.digest[:12]}, "
                f"and the trial's is {self.original.data_digest[:12]}{reading_hint(stored.made_in_format)}."
                f"\n{_ELSEWHERE}"
            )
        return found

    def _moved_folders(self, given: dict[str, Any]) -> list[str]:
        """Return the keys that only name the original's model or adapter in another place."""
        original = self.original
        config = _changed(original.config, given)
        folders = {key: name for key in FOLDER_KEYS if (name := config.flat()[key]) and Path(name).is_absolute()}
        for key, name in folders.items():
            if not Path(name).is_dir():
                raise InputError(f"{key}: there is no folder {name}. If it lies elsewhere, pass --set {key}=PATH")
        if config_digest(config, original.data_digest) == original.config_digest:
            return list(given)
        if folders and not given:
            raise InputError(
                f"the files in {' or '.join(folders.values())} are not those that trial {original.number} ran on. "
                f"Name the right folder with --set {next(iter(folders))}=PATH"
            )
        if given:
            self._reporter.notify(
                f"{' and '.join(given)}: not what trial {original.number} ran on, so its replay is another "
                "configuration. eval_loss compares only between models that share a tokenizer"
            )
        return []

    def check(self, worker: Worker) -> Preflight:
        """Check all that needs a worker, and return what running the replay needs."""
        stored = self._stored
        spec = Spec.model_validate(nest(self.config.flat()) | {"search": {"objective": stored.objectives}})
        preflight = run_preflight(
            spec,
            worker,
            stored.store.cache,
            self._reporter,
            store=stored.store,
            keep_bad=self._keep_bad,
            split=self._split,
        )
        preflight.refuse_missing_weights()
        if preflight.retain and stored.retain_digest not in (None, preflight.retain.file.digest):
            raise InputError("data.retain is not what the sweep scored. Pass --set data.retain=PATH, or =null")
        if preflight.held_out and held_out_digest(stored, self.original) not in (None, preflight.held_out.digest):
            preflight = self._with_common_text(preflight, worker)
        if "model.name" not in self._changed_keys:
            self._refuse_other_training(preflight, worker)
        return preflight

    def _refuse_other_training(self, preflight: Preflight, worker: Worker) -> None:
        now = self.config.flat()
        config = self.original.config.with_values({key: now[key] for key in (*FOLDER_KEYS, TRUST)})
        train = protocol.DataFile(path=str(self._data.train), digest=self._data.train_digest)
        difference = TrainingCheck(self._stored, preflight.held_out, worker).difference(self.original, config, train)
        if difference:
            raise InputError(
                f"trial {self.original.number} cannot be replayed, since it would not run as it did: {difference}. Its "
                "results and adapter still stand. To train as this release does, run the spec under another name"
            )

    def _with_common_text(self, preflight: Preflight, worker: Worker) -> Preflight:
        """Return the preflight with the held-out text as the sweep cut it, to fit all of its tokenizers."""
        stored = self._stored
        digest = held_out_digest(stored, self.original) or ""
        for path in (held_out_file(stored, self.original), stored.store.cache / f"{digest}.jsonl"):
            if path and path.is_file() and file_digest(path) == digest:
                return replace(preflight, held_out=protocol.DataFile(path=str(path), digest=digest))
        models = [self._model(name, revision) for name, revision in stored.revisions.items()]
        preflight = cut_as_text(preflight, models, worker, self._reporter)
        if not preflight.held_out or preflight.held_out.digest != digest:
            raise InputError(
                f"the held-out text does not come out as the sweep cut it for {', '.join(stored.revisions)}: a "
                "tokenizer differs here. Replay from a copy of the sweep's store, which has the text"
            )
        return preflight

    def _model(self, name: str, revision: str | None) -> ModelConfig:
        """Return one of the sweep's models. A folder that has moved is looked for beside this replay's."""
        own = self.config.model
        if Path(name).is_absolute() and not Path(name).is_dir():
            is_own = name == self.original.config.model.name and "model.name" not in self._changed_keys
            found = Path(own.name) if is_own else Path(own.name).parent / Path(name).name
            if not (found.is_absolute() and found.is_dir()):
                raise InputError(
                    f"the sweep cut its held-out text to fit the tokenizer of {name} too, which is not here. Put "
                    "that folder beside this trial's model, or replay from a copy of the sweep's store"
                )
            name = str(found)
        return own.model_copy(update={"name": name, "revision": revision})

    def trial(self, preflight: Preflight, seed: int | None = None) -> Trial:
        """Return the replay, under its own seed if one is given."""
        original = self.original
        seeded = {} if seed is None else {"seed": seed}
        config = preflight.resolve(self.config.with_values(seeded))
        before = original.config.flat()
        now = config.flat()
        changes = {key: now[key] for key in self._changed_keys if now[key] != before[key]} | seeded
        data_digest = preflight.data_of(config.data).digest
        digest = config_digest(config, data_digest)
        # The same path may hold another model by now.
        if not changes and digest != original.config_digest:
            changes = {key: now[key] for key in self._changed_keys if key in FOLDER_KEYS}
        return Trial(
            number=original.number,
            params=original.params,
            config=config,
            config_digest=digest,
            data_digest=data_digest,
            shares_answers=original.shares_answers or "generation.examples" in changes,
            replay=changes,
            replay_of=original.config_digest,
        )


def _changed(config: TrialConfig, values: Mapping[str, Any]) -> TrialConfig:
    try:
        return config.with_values(values)
    except ValidationError as error:
        raise InputError(f"--set: {'; '.join(own_reasons(error)) or error.errors()[0]['msg']}") from None
