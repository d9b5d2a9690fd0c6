"""Looking at a spec's data and models before any trial is spent."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import DataConfig, Precision, TrialConfig
from engine.data.split import PreparedData, prepare
from engine.errors import InputError
from engine.facts import Counts
from engine.memory.workload import Workload
from orchestrator.records import SweepInfo
from orchestrator.report.progress import Progress
from orchestrator.spec.schema import Spec
from orchestrator.workers.interface import Worker

_DEFAULT_ANSWERS = 64
_DEFAULT_CUTOFF = DataConfig.model_fields["cutoff_len"].default
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")


class Survey:
    """Also settles what the spec leaves open. `earlier` is what an existing sweep has already settled."""

    def __init__(
        self,
        spec: Spec,
        worker: Worker,
        cache: Path,
        progress: Progress,
        earlier: SweepInfo | None = None,
        precision: Precision | None = None,
    ) -> None:
        self.spec, self._cache, self._progress = spec, cache, progress
        self._prepared: dict[int | None, PreparedData] = {}
        samples = self._values("data.max_train_examples")
        self.sample: int | None = None if None in samples else max(samples)
        self.data = self.prepared(self.sample)
        self.cutoffs = sorted(self._values("data.cutoff_len"))
        self.eval_cutoff: int = spec.data.eval_cutoff_len or (earlier.eval_cutoff_len if earlier else self.cutoffs[-1])
        self.held_out = _file(self.data.eval, self.data.eval_digest) if self.data.eval else None

        progress.status("Starting a worker")
        self.device = worker.ready()
        self.precision = earlier.precision if earlier else precision or self.device.default_precision
        pinned = earlier.revisions if earlier and earlier.settings["model.revision"] == spec.model.revision else {}
        models = [spec.trial({"model.name": name}).model for name in self._values("model.name")]
        models = [m.model_copy(update={"revision": pinned.get(m.name, m.revision)}) for m in models]
        self.models = {model.name: self._inspect(model, worker) for model in models}
        if self.held_out and len({found.vocabulary_digest for found in self.models.values()}) > 1:
            self._refuse_ranking_by_loss()
            self.cut_as_text(models, worker)
        self._check()
        progress.status(None)

    def _values(self, key: str) -> list[Any]:
        return self.spec.space.extremes(key) if self.spec.space.settings else [self.spec.flat()[key]]

    def prepared(self, sample: int | None) -> PreparedData:
        if sample not in self._prepared:
            config = self.spec.data.model_copy(update={"max_train_examples": sample})
            self._prepared[sample] = prepare(config, self._cache, lambda done: self._progress.count("Reading", done))
        return self._prepared[sample]

    def train_file(self, config: TrialConfig) -> protocol.DataFile:
        data = self.prepared(config.data.max_train_examples)
        return _file(data.train, data.train_digest)

    def _inspect(self, model: Any, worker: Worker) -> protocol.Inspected:
        self._progress.status(f"Reading {model.name}")
        job = protocol.Inspect(
            model=worker.put_model(model),
            train=worker.put_data(_file(self.data.train, self.data.train_digest)),
            held_out=self.held_out and worker.put_data(self.held_out),
            cutoffs=self.cutoffs,
            eval_cutoff=self.eval_cutoff,
        )
        total = self.data.train_count
        return worker.ask(job, protocol.Inspected, lambda done: self._progress.count("Tokenizing", done, total))

    def _refuse_ranking_by_loss(self) -> None:
        if any(objective.name == "eval_loss" for objective in self.spec.search.objectives):
            raise InputError(
                "the models in model.name have different tokenizers or chat templates, so their eval_loss, which is "
                "a loss per token, cannot be compared. Set search.objective: eval_bits_per_byte"
            )

    def cut_as_text(self, models: list[Any], worker: Worker) -> None:
        assert self.held_out
        job = protocol.CutText(
            models=[worker.put_model(model) for model in models],
            held_out=worker.put_data(self.held_out),
            cutoff=self.eval_cutoff,
        )
        made = worker.ask(job, protocol.Made)
        path = self._cache / Path(made.path).name
        worker.fetch(made.path, path)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self.held_out = _file(path.replace(self._cache / f"{digest}.jsonl"), digest)
        self.models = {model.name: self._inspect(model, worker) for model in models}

    def _check(self) -> None:
        spec = self.spec
        for name, found in self.models.items():
            if not found.counts[self.cutoffs[-1]].examples:
                floor = (
                    f"it takes {min(found.train.floors)}" if found.train.floors else "; ".join(found.train.unrendered)
                )
                raise InputError(f"no training example keeps any answer at data.cutoff_len {self.cutoffs[-1]}: {floor}")
            if found.held_out_counts and not found.held_out_counts.examples:
                raise InputError(f"no held-out example keeps any answer at data.eval_cutoff_len {self.eval_cutoff}")
            for values in self._variants(name):
                config = self.resolve(spec.trial(values))
                if config.adapter.method != "prefix":
                    found.facts.targets(config.adapter)
                self._check_positions(config)

    def _variants(self, name: str) -> Iterator[dict[str, Any]]:
        """Each value of the keys that a model can refuse, as a trial of this model could have it."""
        space = self.spec.space
        written = next(w for w in self._values("model.name") if self.spec.trial({"model.name": w}).model.name == name)
        for key in ("adapter.targets", "adapter.method", "adapter.init_from", "data.cutoff_len"):
            cases = [case for case in space.cases(key) if written in case.when.get("model.name", [written])]
            values = [v for case in cases for v in case.ends] if cases else [self.spec.flat()[key]]
            values += [
                e[key] for e in self.spec.search.start_with if key in e and e.get("model.name", written) == written
            ]
            for value in values:
                pinned = {"model.name": written, key: value}
                yield space.sample(lambda d: d.high if d.key == "adapter.prefix_len" and d.high else d.ends[0], pinned)

    def _check_positions(self, config: TrialConfig) -> None:
        if not (positions := self.models[config.model.name].facts.positions):
            return
        prefix = config.adapter.prefix_len * (config.adapter.method == "prefix")
        # The default cutoff is refused only when the data is really that long.
        asked = [cutoff for cutoff in (config.data.cutoff_len, self.eval_cutoff) if cutoff != _DEFAULT_CUTOFF]
        if (length := max([self.workload(config).longest + prefix, *asked])) > positions:
            raise InputError(
                f"data.cutoff_len or data.eval_cutoff_len: {length:,} tokens is past the {positions:,} positions of "
                f"{config.model.name}. Set them to {positions - prefix:,} or less"
            )

    def refuse_missing_weights(self) -> None:
        for name in self.models:
            if Path(name).is_absolute() and not any(any(Path(name).glob(pattern)) for pattern in _WEIGHTS):
                raise InputError(f"model.name: {name} has a config but no weights")

    def resolve(self, config: TrialConfig, execution: Mapping[str, Any] = {}) -> TrialConfig:
        """The trial with nothing left to `auto` but its execution plan."""
        values: dict[str, Any] = {
            "model.revision": self.models[config.model.name].facts.revision,
            "data.eval_cutoff_len": self.eval_cutoff,
        }
        if config.model.precision == "auto":
            values["model.precision"] = self.precision
        if config.generation.examples is None:
            needed = any(objective.generated for objective in self.spec.search.objectives)
            values["generation.examples"] = _DEFAULT_ANSWERS * needed
        if config.adapter.init_from:
            values |= _saved_adapter(Path(config.adapter.init_from))
        flat = config.flat()
        return config.with_values(values | {key: value for key, value in execution.items() if flat[key] == "auto"})

    def workload(self, config: TrialConfig) -> Workload:
        found = self.models[config.model.name]
        return Workload(config, found.facts, found.train, found.held_out)

    def notices(self) -> Iterator[str]:
        yield from self.data.notices
        for name, found in self.models.items():
            prefix = f"{name}: " * (len(self.models) > 1)
            for lengths in filter(None, (found.train, found.held_out)):
                yield from (f"{prefix}Skipped {count:,} records: {why}" for why, count in lengths.unrendered.items())
            for cutoff, counts in found.counts.items():
                yield f"{prefix}Training data at cutoff_len {cutoff}: {describe_counts(counts)}"
            if found.held_out_counts:
                yield f"{prefix}Held-out data at {self.eval_cutoff} tokens: {describe_counts(found.held_out_counts)}"
        if any(self._values("adapter.init_from")):
            yield "adapter.init_from decides the method, targets, rank and alpha; the spec's own have no effect"


def describe_counts(counts: Counts) -> str:
    return f"{counts.examples:,} examples, {counts.cut:,} cut, {counts.skipped:,} skipped"


def _file(path: Path, digest: str) -> protocol.DataFile:
    return protocol.DataFile(path=str(path), digest=digest)


def _saved_adapter(folder: Path) -> dict[str, Any]:
    """The settings that a `peft` folder fixes."""
    try:
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        if not any(folder.glob("adapter_model.*")):
            raise ValueError("it has no weights")
        if saved["peft_type"] == "PREFIX_TUNING":
            return {"adapter.method": "prefix", "adapter.prefix_len": saved["num_virtual_tokens"]}
        if saved["peft_type"] != "LORA" or saved.get("modules_to_save"):
            raise ValueError("only LoRA, DoRA and prefix adapters, with no modules_to_save, can be continued")
        targets = saved["target_modules"]
        return {
            "adapter.method": "dora" if saved.get("use_dora") else "lora",
            "adapter.targets": "all" if isinstance(targets, str) else sorted({t.rpartition(".")[2] for t in targets}),
            "adapter.rank": saved["r"],
            "adapter.alpha": saved["lora_alpha"],
            "adapter.rslora": saved.get("use_rslora", False),
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"adapter.init_from: {folder} is not an adapter that we can continue: {error}") from error
