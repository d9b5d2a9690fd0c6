"""Looking at a spec's data and models before any trial is spent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import DataConfig, ModelConfig, Precision, TrialConfig
from engine.data.chat import answer_text
from engine.data.conversation import read_conversations
from engine.data.split import PreparedData, prepare, sampled
from engine.digests import file_digest
from engine.errors import InputError, OutsideError
from engine.facts import RENDERING, Counts, Device
from engine.planning.adapted import ran_differently
from engine.planning.workload import Workload
from orchestrator.judge.files import Sample, read_retain
from orchestrator.judge.grouping import Grouping
from orchestrator.report.progress import Progress
from orchestrator.search.objectives import Metric, try_metrics
from orchestrator.spec.schema import CLASSIFYING, Spec
from orchestrator.store.identity import FOLDER_KEYS, content_of
from orchestrator.store.records import SweepInfo
from orchestrator.sweep import continuing, preferences
from orchestrator.sweep.rendering import counted_remarks, refuse_other_rendering
from orchestrator.workers.interface import Worker

_DEFAULT_ANSWERS = 64
_DEFAULT_CUTOFF = DataConfig.model_fields["cutoff_len"].default
_TOKENS = "adapter.train_tokens"
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")


@dataclass(frozen=True)
class Preflight:
    """What was found, and what the spec left open and is now settled."""

    spec: Spec
    device: Device
    precision: Precision
    eval_cutoff: int
    cache: Path
    pool: PreparedData
    """The data as it was read and split, once. Every sample is drawn from it."""
    data: PreparedData
    """The largest sample in the space."""
    held_out: protocol.DataFile | None
    models: dict[str, protocol.Inspected]
    contents: dict[str, str | None]
    """What was in each model's and adapter's folder."""
    rendering: int
    day: date | None
    """What a chat template prints as today."""
    retain: Sample | None = None
    _samples: dict[int | None, PreparedData] = field(default_factory=dict)

    def prepared(self, sample: int | None) -> PreparedData:
        if sample not in self._samples:
            self._samples[sample] = sampled(self.pool, sample, self.spec.data.seed)
        return self._samples[sample]

    def held_out_groups(self) -> Grouping:
        assert self.pool.held_out and self.held_out
        return Grouping(self.pool.held_out, cut=Path(self.held_out.path))

    def confirm_folders(self) -> None:
        for name, before in self.contents.items():
            if content_of(name) != before:
                raise OutsideError(f"{name} {'has changed' if Path(name).is_dir() else 'is gone'} since the start")

    def train_file(self, config: TrialConfig) -> protocol.DataFile:
        data = self.prepared(config.data.max_train_examples)
        return _file(data.train, data.train_digest)

    def refuse_missing_weights(self) -> None:
        for name in self.models:
            if Path(name).is_absolute() and not any(any(Path(name).glob(pattern)) for pattern in _WEIGHTS):
                raise InputError(f"model.name: {name} has a config but no weights")

    def refuse_failing_metrics(self, metrics: dict[str, Metric]) -> None:
        held_out = read_conversations(Path(self.held_out.path)) if self.held_out else ()
        chats = islice((found for found in held_out if len(found.messages) > 1), _DEFAULT_ANSWERS)
        if metrics and (references := [answer_text(chat.messages[-1]) for chat in chats]):
            try_metrics(metrics, references)

    def resolve(self, config: TrialConfig, execution: Mapping[str, Any] = {}) -> TrialConfig:
        """The trial with nothing left to `auto` but its execution plan."""
        values: dict[str, Any] = {
            "model.revision": self.models[config.model.name].facts.revision,
            "data.eval_cutoff_len": self.eval_cutoff,
        }
        template = self.models[config.model.name].template
        values["model.chat_template"] = template.chosen
        values["model.template_date"] = self.day if template.prints_date else None
        if config.model.precision == "auto":
            values["model.precision"] = self.precision
        if config.generation.examples is None:
            needed = any(objective.generated for objective in self.spec.search.objectives)
            # Labels are quick to generate, and a rare class needs every row that it has.
            classifies = any(objective.name in CLASSIFYING for objective in self.spec.search.objectives)
            values["generation.examples"] = self.data.eval_count if classifies else _DEFAULT_ANSWERS * needed
        if config.adapter.init_from:
            values |= continuing.saved_settings(Path(config.adapter.init_from))
        flat = config.flat()
        return config.with_values(values | {key: value for key, value in execution.items() if flat[key] == "auto"})

    def workload(self, config: TrialConfig) -> Workload:
        found = self.models[config.model.name]
        return Workload(config, found.facts, found.train, found.held_out)

    def ran_differently(self, config: TrialConfig, version: int) -> str | None:
        """Of a trial that a release with that version of `ADAPTING` ran."""
        found = self.models.get(config.model.name)
        return ran_differently(config, found.facts, version) if found else None

    def notices(self) -> Iterator[str]:
        yield from self.spec.notices
        yield from self.data.notices
        yield from preferences.notices(self.spec, self.data)
        for name, found in self.models.items():
            prefix = f"{name}: " * (len(self.models) > 1)
            for lengths in filter(None, (found.train, found.held_out)):
                yield from (f"{prefix}Skipped {count:,} records: {why}" for why, count in lengths.unrendered.items())
            remarks = counted_remarks(*(lengths.remarks for lengths in (found.train, found.held_out) if lengths))
            yield from (f"{prefix}{notice}" for notice in (*found.template.notices, *remarks))
            if found.template.prints_date and self.day:
                yield f"{prefix}The chat template prints the date, which is pinned to {self.day} (model.template_date)"
            elif self.spec.model.template_date:
                yield f"{prefix}model.template_date has no effect, since the chat template prints no date"
            for cutoff, counts in found.counts.items():
                yield f"{prefix}Training data at cutoff_len {cutoff}: {describe_counts(counts)}"
            if found.held_out_counts:
                yield f"{prefix}Held-out data at {self.eval_cutoff} tokens: {describe_counts(found.held_out_counts)}"
        if any(_values(self.spec, "adapter.init_from")):
            yield "adapter.init_from decides the method, targets, rank and alpha; the spec's own have no effect"
            for values in (values for name in self.models for values in _variants(self.spec, name)):
                if notice := continuing.other_template(self.resolve(self.spec.trial(values))):
                    yield notice
                    break


def run_preflight(
    spec: Spec,
    worker: Worker,
    cache: Path,
    progress: Progress,
    earlier: SweepInfo | None = None,
    precision: Precision | None = None,
    keep_bad: bool | None = None,
    rendering: int = RENDERING,
    exact_split: bool = False,
) -> Preflight:
    """`earlier` is what an existing sweep has already settled. A replay gives the arguments after it instead."""
    config = spec.data.model_copy(update={"max_train_examples": _only_sample(spec, earlier)})
    keep_bad = spec.prefers if keep_bad is None else keep_bad
    exact_split = earlier.exact_split if earlier else exact_split
    pool = prepare(config, cache, partial(progress.count, "Reading"), keep_bad=keep_bad, exact_split=exact_split)
    for most in _values(spec, "data.max_train_examples") if spec.prefers else [None]:
        preferences.refuse_unfit_training(spec, sampled(pool, most, spec.data.seed))
    data = sampled(pool, largest_sample(spec), spec.data.seed)
    retain = read_retain(spec.data, cache, progress)
    progress.status("Starting a worker")
    device = worker.ready()
    precision = earlier.precision if earlier else precision or device.default_precision
    cutoff = spec.data.eval_cutoff_len or (
        earlier.eval_cutoff_len if earlier else max(_values(spec, "data.cutoff_len"))
    )
    held_out = _file(data.eval, data.eval_digest) if data.eval else None
    pinned = earlier.revisions if earlier and earlier.settings["model.revision"] == spec.model.revision else {}
    models = [spec.trial({"model.name": name}).model for name in _values(spec, "model.name")]
    rendering = earlier.rendering if earlier else rendering
    day = spec.model.template_date or (earlier.day if earlier else date.today() if rendering > 1 else None)
    models = [m.model_copy(update={"revision": pinned.get(m.name, m.revision), "template_date": day}) for m in models]
    folders = (spec.trial({key: value}).flat()[key] for key in FOLDER_KEYS for value in _values(spec, key))
    contents = {name: content_of(name) for name in folders if name}
    found = Preflight(spec, device, precision, cutoff, cache, pool, data, held_out, {}, contents, rendering, day)
    found = _inspected(replace(found, retain=retain), models, worker, progress)
    files = [_file(data.train, data.train_digest), *filter(None, [held_out])]
    refuse_other_rendering(rendering, models, files, worker)
    differ = len({model.vocabulary_digest for model in found.models.values()}) > 1
    if differ and any(objective.name == "retain_loss" for objective in spec.search.objectives):
        raise InputError(
            "the models in model.name have different tokenizers or chat templates, so their retain_loss, which is a "
            "loss per token, cannot be compared. Take it out of search.objective"
        )
    if held_out and differ:
        if any(objective.name == "eval_loss" for objective in spec.search.objectives):
            raise InputError(
                "the models in model.name have different tokenizers or chat templates, so their eval_loss, which is "
                "a loss per token, cannot be compared. Set search.objective: eval_bits_per_byte"
            )
        found = cut_as_text(found, models, worker, progress)
    _refuse_what_cannot_train(found, earlier)
    progress.status(None)
    return found


def _values(spec: Spec, key: str) -> list[Any]:
    return spec.space.extremes(key) if spec.space.settings else [spec.flat()[key]]


def _train_tokens(spec: Spec) -> tuple[str, ...]:
    """Those of any trial."""
    lists = [*_values(spec, _TOKENS), *(entry.get(_TOKENS, ()) for entry in spec.search.start_with)]
    return tuple(dict.fromkeys(token for tokens in lists for token in tokens))


def largest_sample(spec: Spec) -> int | None:
    samples = _values(spec, "data.max_train_examples")
    return None if None in samples else max(samples)


def _only_sample(spec: Spec, earlier: SweepInfo | None) -> int | None:
    """The size of the sample, if no trial of this sweep can have another. Then the rest need not be kept."""
    key = "data.max_train_examples"
    samples = {*_values(spec, key), *([earlier.data_sample] if earlier else [])}
    return samples.pop() if len(samples) == 1 and not (earlier and key in earlier.swept) else None


def _inspected(found: Preflight, models: list[ModelConfig], worker: Worker, progress: Progress) -> Preflight:
    inspected, total = dict(found.models), found.data.train_count
    for model in models:
        progress.status(f"Reading {model.name}")
        job = protocol.Inspect(
            model=worker.put_model(model),
            tokens=_train_tokens(found.spec),
            train=worker.put_data(_file(found.data.train, found.data.train_digest)),
            held_out=found.held_out and worker.put_data(found.held_out),
            cutoffs=sorted(_values(found.spec, "data.cutoff_len")),
            eval_cutoff=found.eval_cutoff,
            takes=preferences.counted_for(found.spec),
        )
        inspected[model.name] = worker.ask(job, protocol.Inspected, partial(progress.count, "Tokenizing", total=total))
    return replace(found, models=inspected)


def cut_as_text(found: Preflight, models: list[ModelConfig], worker: Worker, progress: Progress) -> Preflight:
    """With the held-out text cut to fit all of these models' tokenizers."""
    assert found.held_out
    there = [worker.put_model(model) for model in models]
    job = protocol.CutText(
        models=there,
        tokens=_train_tokens(found.spec),
        held_out=worker.put_data(found.held_out),
        cutoff=found.eval_cutoff,
    )
    made = worker.ask(job, protocol.Made)
    worker.fetch(made.path, path := found.cache / Path(made.path).name)
    digest = file_digest(path)
    held_out = _file(path.replace(found.cache / f"{digest}.jsonl"), digest)
    return _inspected(replace(found, held_out=held_out), models, worker, progress)


def _refuse_what_cannot_train(found: Preflight, earlier: SweepInfo | None) -> None:
    spec, cutoff = found.spec, max(_values(found.spec, "data.cutoff_len"))
    for name, model in found.models.items():
        if not model.counts[cutoff].examples:
            floor = f"it takes {min(model.train.floors)}" if model.train.floors else "; ".join(model.train.unrendered)
            raise InputError(f"no training example keeps any answer at data.cutoff_len {cutoff}: {floor}")
        if model.held_out_counts and not model.held_out_counts.examples:
            raise InputError(f"no held-out example keeps any answer at data.eval_cutoff_len {found.eval_cutoff}")
        if model.held_out:
            preferences.refuse_unfit_held_out(spec, model.held_out, found.eval_cutoff)
        varies = len(_values(spec, _TOKENS)) > 1 or (earlier and _TOKENS in earlier.swept)
        if varies and (added := model.facts.tokens.added):
            raise InputError(
                f"{_TOKENS} cannot be swept here, nor differ between trials, since {name} lacks {', '.join(added)}, "
                "and adding a token changes what the trials are scored on. Give it one value"
            )
        if _TOKENS in spec.space.keys and earlier and _TOKENS in earlier.settings and _TOKENS not in earlier.swept:
            raise InputError(f"space: {_TOKENS} was fixed in this sweep, and may have added tokens; use another name")
        for values in _variants(spec, name):
            config = found.resolve(spec.trial(values))
            if config.adapter.method != "prefix":
                model.facts.targets(config.adapter)
            continuing.refuse_other_tokens(config.adapter, model.facts)
            _check_positions(found, config)


def _variants(spec: Spec, name: str) -> Iterator[dict[str, Any]]:
    """Each value of the keys that a model can refuse, as a trial of this model could have it."""
    space = spec.space
    written = next(w for w in _values(spec, "model.name") if spec.trial({"model.name": w}).model.name == name)
    for key in ("adapter.targets", "adapter.method", "adapter.init_from", "data.cutoff_len"):
        cases = [case for case in space.cases(key) if written in case.when.get("model.name", [written])]
        values = [v for case in cases for v in case.ends] if cases else [spec.flat()[key]]
        values += [e[key] for e in spec.search.start_with if key in e and e.get("model.name", written) == written]
        for value in values:
            pinned = {"model.name": written, key: value}
            yield space.sample(lambda d: d.high if d.key == "adapter.prefix_len" and d.high else d.ends[0], pinned)


def _check_positions(found: Preflight, config: TrialConfig) -> None:
    if not (positions := found.models[config.model.name].facts.positions):
        return
    prefix = config.adapter.prefix_len * (config.adapter.method == "prefix")
    # The default cutoff is refused only when the data is really that long.
    asked = [cutoff for cutoff in (config.data.cutoff_len, found.eval_cutoff) if cutoff != _DEFAULT_CUTOFF]
    if (length := max([found.workload(config).longest + prefix, *asked])) > positions:
        raise InputError(
            f"data.cutoff_len or data.eval_cutoff_len: {length:,} tokens is past the {positions:,} positions of "
            f"{config.model.name}. Set them to {positions - prefix:,} or less"
        )


def describe_counts(counts: Counts) -> str:
    return f"{counts.examples:,} examples, {counts.cut:,} cut, {counts.skipped:,} skipped"


def _file(path: Path, digest: str) -> protocol.DataFile:
    return protocol.DataFile(path=str(path), digest=digest)
