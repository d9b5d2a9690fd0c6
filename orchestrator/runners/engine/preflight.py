"""Looking at a spec's data and models before any trial is spent."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import DataConfig, ModelConfig, Precision, TrialConfig, new_tokens_for, share_key
from engine.data.groups import find_overlap
from engine.data.mixing import Mix
from engine.data.seen import UNKNOWN, Seen
from engine.data.split import PreparedData, SplitRules, prepare, sampled
from engine.data.wording import Wording
from engine.errors import InputError, OutsideError
from engine.facts import Counts, Device
from engine.files import file_digest
from engine.planning.workload import Workload
from engine.units import counted
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.grouping import Grouping
from orchestrator.evaluation.samples import Sample, held_out_sample, read_retain, some_training_answers
from orchestrator.evaluation.training_data import TRAINED_ON, UNKNOWN_START, kept_split, seen_by_adapter, seen_in
from orchestrator.metrics.scoring import refuse_unfit_metrics
from orchestrator.metrics.table import Metric
from orchestrator.runners.engine.checks import (
    counted_for,
    other_template,
    refuse_other_tokens,
    refuse_unfit_held_out,
    refuse_unfit_mix,
    refuse_unfit_training,
    saved_settings,
    unpaired_notices,
)
from orchestrator.runners.engine.prompts import refuse_other_examples, whole_cutoff, wordings_of
from orchestrator.spec.schema import Spec
from orchestrator.store.identity import FOLDER_KEYS, config_digest, content_of, incomparable, may_change
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.workers.interface import Worker

_DEFAULT_ANSWERS = 64
_DEFAULT_CUTOFF = DataConfig.model_fields["cutoff_len"].default
_TOKENS = "adapter.train_tokens"
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")


@dataclass(frozen=True)
class Preflight:
    """What was found, and what the spec left open and is now settled."""

    spec: Spec
    wording: Wording
    """The prompt that the data below is in."""
    device: Device
    precision: Precision
    eval_cutoff: int
    cache: Path
    all_data: PreparedData
    """The data as it was read and split, once. Every sample is drawn from it."""
    mix: Mix
    data: PreparedData
    """The largest sample in the space, with the largest shares of `data.mix`."""
    held_out: protocol.DataFile | None
    models: dict[str, protocol.Inspected]
    contents: dict[str, str | None]
    """What was in each model's and adapter's folder."""
    day: date | None
    """What a chat template prints as today."""
    split: SplitRules
    starts: dict[str, Seen]
    """What each folder in `adapter.init_from` was trained on."""
    retain: Sample | None = None
    earlier_limit: int | None = None
    """The `generation.max_new_tokens` of a sweep that exists."""
    _by_wording: dict[Wording, "Preflight"] = field(default_factory=dict, repr=False, compare=False)
    """The same records in each of the sweep's prompts. All of them share this."""
    _samples: dict[int | None, PreparedData] = field(default_factory=dict)
    _mixtures: dict[str, PreparedData] = field(default_factory=dict)
    _seen: dict[str, Seen] = field(default_factory=dict)

    def of(self, config: TrialConfig) -> "Preflight":
        """Return what was found in this trial's own prompt."""
        return self._in(Wording.of(config.data))

    def _in(self, wording: Wording) -> "Preflight":
        return self if wording == self.wording else self._by_wording.get(wording, self)

    @property
    def reworded(self) -> dict[Wording, "Preflight"]:
        """What was found in the sweep's other prompts."""
        return {wording: one for wording, one in self._by_wording.items() if wording != self.wording}

    @property
    def in_each_wording(self) -> list["Preflight"]:
        return [self, *self.reworded.values()]

    @property
    def data_config(self) -> DataConfig:
        """The settings that read a file in this wording."""
        return self.wording.applied_to(self.spec.data)

    @cached_property
    def any_start(self) -> Seen:
        return reduce(Seen.__or__, self.starts.values(), Seen())

    def start_of(self, config: TrialConfig) -> Seen:
        if not config.adapter.init_from:
            return Seen()
        return self.starts.get(config.adapter.init_from, UNKNOWN)

    def record_training(self, config: TrialConfig, adapter: Path) -> None:
        """Write into a finished trial's adapter what it and its ancestors were trained on."""
        data = self.data_of(config.data)
        if data.train_digest not in self._seen:
            self._seen[data.train_digest] = seen_in(data)
        (self._seen[data.train_digest] | self.start_of(config)).save(adapter / TRAINED_ON)

    def prepared(self, sample: int | None) -> PreparedData:
        if sample not in self._samples:
            self._samples[sample] = sampled(self.all_data, sample, self.spec.data.seed)
        return self._samples[sample]

    def data_of(self, config: DataConfig) -> PreparedData:
        own = self._in(Wording.of(config))
        key = repr((own.wording, config.max_train_examples, config.shares))
        if key not in self._mixtures:
            self._mixtures[key] = own.mix.into(own.prepared(config.max_train_examples), config.shares)
        return self._mixtures[key]

    def held_out_groups(self) -> Grouping:
        assert self.all_data.held_out and self.held_out
        return Grouping(self.all_data.held_out, cut=Path(self.held_out.path))

    def confirm_folders(self) -> None:
        for name, before in self.contents.items():
            if content_of(name) != before:
                raise OutsideError(f"{name} {'has changed' if Path(name).is_dir() else 'is gone'} since the start")

    def train_file(self, config: TrialConfig) -> protocol.DataFile:
        data = self.data_of(config.data)
        return _file(data.train, data.train_digest)

    def refuse_missing_weights(self) -> None:
        for name in self.models:
            if Path(name).is_absolute() and not any(any(Path(name).glob(pattern)) for pattern in _WEIGHTS):
                raise InputError(f"model.name: {name} has a config but no weights")

    @cached_property
    def held_out_sample(self) -> Sample:
        assert self.held_out
        return held_out_sample(self.held_out, self.data_config, self.all_data, self.spec.prefers)

    def refuse_unfit_metrics(self, metrics: Sequence[Metric]) -> None:
        if not (metrics and self.held_out):
            return
        for name, found in self.models.items():
            if not found.template.reads_tool_calls and any(metric.needs == "tool_calls" for metric in metrics):
                raise InputError(
                    f"search.objective: finesweep cannot read tool calls as the chat template of {name} writes them. "
                    "Choose another objective, or another template with model.chat_template"
                )
        right = self.held_out_sample.right_answers(metrics, self._answered_examples())
        if right:
            refuse_unfit_metrics(metrics, right, some_training_answers(self.data), "search.objective")

    def _answered_examples(self) -> int:
        if self.spec.generation.examples is not None:
            return self.spec.generation.examples
        metrics = [objective.metric for objective in self.spec.search.objectives]
        # Labels are quick to generate, and a rare class needs every row that it has.
        if any(metric.takes_labels for metric in metrics):
            return self.data.eval_count
        return _DEFAULT_ANSWERS if any(metric.is_generated for metric in metrics) else 0

    def resolve(self, config: TrialConfig, execution: Mapping[str, Any] = {}) -> TrialConfig:
        """Return the trial with nothing left to `auto` but its execution plan."""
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
            values["generation.examples"] = self._answered_examples()
        if config.generation.max_new_tokens is None:
            longest = max(found.longest_reference for found in self.models.values())
            values["generation.max_new_tokens"] = self.earlier_limit or new_tokens_for(longest, self.eval_cutoff)
        if config.adapter.init_from:
            values |= saved_settings(Path(config.adapter.init_from))
        flat = config.flat()
        return config.with_values(values | {key: value for key, value in execution.items() if flat[key] == "auto"})

    def workload(self, config: TrialConfig) -> Workload:
        found = self.of(config).models[config.model.name]
        return Workload(
            config, found.facts, found.train, found.held_out, mixed_share=sum(_largest_shares(self.spec).values())
        )

    def current_config(self, trial: Trial, execution: Mapping[str, Any]) -> TrialConfig | None:
        """Return a trial's settings with today's paths, limits and execution keys, unless its model left the space."""
        asked = self.spec.trial(Wording.of(trial.config.data).settings | trial.params)
        if asked.model.name not in self.models:
            return None
        today = self.resolve(asked, execution)
        if config_digest(today, trial.data_digest) == trial.config_digest:
            return today
        own = trial.config.with_values({key: value for key, value in today.flat().items() if may_change(key)})
        return own if own.model.name in self.models else None

    def notices(self) -> Iterator[str]:
        yield from self.spec.notices
        if self.spec.judge.url and not any(one.metric.needs == "judge" for one in self.spec.search.objectives):
            yield "judge has no effect on the ranking, since judge_score is no objective. `evaluate` can use it"
        yield from self.data.notices
        if self.held_out and not self.any_start.is_complete:
            yield (
                f"{UNKNOWN_START}. If that includes held-out examples, every score looks better than it is: "
                "set data.eval to a file that it has not seen"
            )
        own = self.prepared(largest_sample(self.spec))
        yield from self.mix.notices(own.train_count, _largest_shares(self.spec))
        yield from unpaired_notices(self.spec, own)
        for name, found in self.models.items():
            prefix = f"{name}: " if len(self.models) > 1 else ""
            for lengths in filter(None, (found.train, found.held_out)):
                yield from (f"{prefix}Skipped {count:,} records: {why}" for why, count in lengths.unrendered.items())
            remarks = counted_remarks(*(lengths.remarks for lengths in (found.train, found.held_out) if lengths))
            yield from (f"{prefix}{notice}" for notice in (*found.template.notices, *remarks))
            if found.template.prints_date and self.day:
                yield f"{prefix}The chat template prints the date, which is pinned to {self.day} (model.template_date)"
            elif self.spec.model.template_date:
                yield f"{prefix}model.template_date has no effect, since the chat template prints no date"
            limit = self.spec.generation.max_new_tokens or self.earlier_limit
            if limit and self._answered_examples() and found.longest_reference > limit:
                yield (
                    f"{prefix}The longest reference has {found.longest_reference:,} tokens, and "
                    f"generation.max_new_tokens is {limit:,}, so a right answer can be cut off"
                )
            for cutoff, counts in found.counts.items():
                yield f"{prefix}Training data at cutoff_len {cutoff}: {describe_counts(counts)}"
            if found.held_out_counts:
                yield f"{prefix}Held-out data at {self.eval_cutoff} tokens: {describe_counts(found.held_out_counts)}"
        yield from self._wording_notices()
        if any(_values(self.spec, "adapter.init_from")):
            yield "adapter.init_from decides the method, targets, rank and alpha; the spec's own have no effect"
            for values in (values for name in self.models for values in _variants(self.spec, name)):
                notice = other_template(self.resolve(self.spec.trial(values)))
                if notice:
                    yield notice
                    break

    def _wording_notices(self) -> Iterator[str]:
        first_with = {self.all_data.digest: self.wording}
        for wording, other in self.reworded.items():
            twin = first_with.setdefault(other.all_data.digest, wording)
            if twin != wording:
                yield (
                    f"{wording} gives the same examples as {twin}. A source's own template, or a row's own system "
                    "prompt, takes the place of these settings"
                )
            for name, found in other.models.items():
                prefix = f"{name}: " if len(self.models) > 1 else ""
                for cutoff, counts in found.counts.items():
                    if counts.cut or counts.skipped:
                        yield f"{prefix}In {wording}, at cutoff_len {cutoff}: {describe_counts(counts)}"
        held_out = [found.held_out_counts for one in self.in_each_wording for found in one.models.values()]
        if self.reworded and any(counts and counts.cut for counts in held_out):
            yield (
                f"Some held-out examples are cut at {self.eval_cutoff:,} tokens, where a longer prompt may leave less "
                "of the answer to score. Set data.eval_cutoff_len to fit them whole"
            )


def run_preflight(
    spec: Spec,
    worker: Worker,
    cache: Path,
    reporter: Reporter,
    *,
    store: Store | None = None,
    earlier: SweepInfo | None = None,
    peers: Callable[[], list[Device]] = list,
    precision: Precision | None = None,
    keep_bad: bool | None = None,
    split: SplitRules | None = None,
) -> Preflight:
    """Read the data, inspect the models, and settle what the spec left open.

    `earlier` is what an existing sweep has already settled. A replay gives the last three arguments instead. `store`
    has that sweep, and may know what `adapter.init_from` was trained on. `peers` starts the sweep's other workers, and
    returns their devices.
    """
    keep_bad = spec.prefers if keep_bad is None else keep_bad
    wordings = wordings_of(spec, earlier, store)
    starts = {name: seen_by_adapter(Path(name), store, reporter) for name in _start_folders(spec)}
    any_start = reduce(Seen.__or__, starts.values(), Seen())
    if earlier and store:
        split = kept_split(store, earlier)
    split = split or SplitRules(never_held_out=any_start, wordings=tuple(dict.fromkeys(one.bare for one in wordings)))

    def read(wording: Wording) -> tuple[PreparedData, Mix]:
        config = wording.applied_to(spec.data).model_copy(update={"max_train_examples": _only_sample(spec, earlier)})
        all_data = prepare(config, cache, partial(reporter.count, "Reading"), keep_bad=keep_bad, split=split)
        all_data = _with_inherited_overlap(all_data, any_start, spec, split, earlier)
        for most in _values(spec, "data.max_train_examples") if spec.prefers else [None]:
            refuse_unfit_training(spec, sampled(all_data, most, spec.data.seed))
        mix = Mix.read(spec.data, all_data, cache, partial(reporter.count, "Reading data.mix"), keep_bad)
        refuse_unfit_mix(spec, mix)
        return all_data, mix

    retain = read_retain(spec.data, cache, reporter)
    readings = {wording: read(wording) for wording in wordings}
    reporter.status("Starting a worker")
    device = worker.ready()
    others = peers() if device.backend == "cuda" else []
    precision = earlier.precision if earlier else precision or _common_precision(device, others)
    cutoff = spec.data.eval_cutoff_len or (
        earlier.eval_cutoff_len if earlier else max(_values(spec, "data.cutoff_len"))
    )
    pinned = {}
    if earlier and earlier.settings["model.revision"] == spec.model.revision:
        pinned = earlier.revisions
    models = [spec.trial({"model.name": name}).model for name in _values(spec, "model.name")]
    day = spec.model.template_date or (earlier.day if earlier else date.today())
    models = [m.model_copy(update={"revision": pinned.get(m.name, m.revision), "template_date": day}) for m in models]
    folders = (spec.trial({key: value}).flat()[key] for key in FOLDER_KEYS for value in _values(spec, key))
    contents = {name: content_of(name) for name in folders if name}
    by_wording: dict[Wording, Preflight] = {}
    each = []
    for wording, (all_data, mix) in readings.items():
        found = Preflight(
            spec=spec,
            wording=wording,
            device=device,
            precision=precision,
            eval_cutoff=cutoff,
            cache=cache,
            all_data=all_data,
            mix=mix,
            data=mix.into(sampled(all_data, largest_sample(spec), spec.data.seed), _largest_shares(spec)),
            held_out=_file(all_data.eval, all_data.eval_digest) if all_data.eval else None,
            models={},
            contents=contents,
            day=day,
            split=split,
            starts=starts,
            retain=retain,
            earlier_limit=earlier.settings["generation.max_new_tokens"] if earlier else None,
            _by_wording=by_wording,
        )
        each.append(_inspected(found, models, worker, reporter))
    if len(each) > 1 and not (earlier or spec.data.eval_cutoff_len):
        whole = whole_cutoff([model for one in each for model in one.models.values()])
        if whole > cutoff:  # a longer prompt would leave less of an answer to score
            each = [_inspected(replace(one, eval_cutoff=whole), models, worker, reporter) for one in each]
    for found in each:
        by_wording[found.wording] = _comparable_across_models(found, models, worker, reporter)
    for found in by_wording.values():
        _refuse_what_cannot_train(found, earlier)
    refuse_other_examples({wording: (one.held_out, one.models) for wording, one in by_wording.items()}, earlier)
    reporter.status(None)
    return by_wording[wordings[0]]


def _comparable_across_models(
    found: Preflight, models: list[ModelConfig], worker: Worker, reporter: Reporter
) -> Preflight:
    objectives = [objective.name for objective in found.spec.search.objectives]
    if len({model.vocabulary_digest for model in found.models.values()}) == 1:
        return found
    if "retain_loss" in objectives:
        raise InputError(
            "the models in model.name have different tokenizers or chat templates, so their retain_loss, which is a "
            "loss per token, cannot be compared. Take it out of search.objective"
        )
    if not found.held_out:
        return found
    if "eval_loss" in objectives:
        raise InputError(
            "the models in model.name have different tokenizers or chat templates, so their eval_loss, which is "
            "a loss per token, cannot be compared. Set search.objective: eval_bits_per_byte"
        )
    return cut_as_text(found, models, worker, reporter)


def _start_folders(spec: Spec) -> list[str]:
    key = "adapter.init_from"
    written = [*_values(spec, key), *(entry[key] for entry in spec.search.start_with if key in entry)]
    return [name for value in dict.fromkeys(written) if (name := spec.trial({key: value}).adapter.init_from)]


def _with_inherited_overlap(
    data: PreparedData, start: Seen, spec: Spec, split: SplitRules, earlier: SweepInfo | None
) -> PreparedData:
    """Count the held-out examples that `adapter.init_from` was trained on. Refuse to resume a share that has some."""
    is_share = isinstance(spec.data.eval, float)
    if not data.held_out or start.is_empty or (is_share and start.to_bytes() == split.never_held_out.to_bytes()):
        return data
    overlap = find_overlap(data.training, data.held_out, data.system_prompt.varies, start.among(data.held_out))
    if overlap.inherited and earlier and is_share:
        why = f"adapter.init_from was trained on {overlap.inherited:,} of its {overlap.total:,} held-out examples"
        raise incomparable(earlier, [f"{why}, which a new sweep would not hold out"])
    notices = [*data.notices, *overlap.inherited_notices("data.eval")]
    return data.model_copy(update={"eval_overlap": overlap.either, "notices": notices})


def _common_precision(device: Device, others: Sequence[Device]) -> Precision:
    """Return the default precision that every GPU has: a T4 beside an A100 has no bf16."""
    if any(other.backend == "cuda" and not other.native_bf16 for other in others):
        return "fp16"
    return device.default_precision


def _values(spec: Spec, key: str) -> list[Any]:
    if spec.space.settings:
        return spec.space.extremes(key)
    return [spec.flat()[key]]


def _train_tokens(spec: Spec) -> tuple[str, ...]:
    """Return the tokens that any trial trains."""
    lists = [*_values(spec, _TOKENS), *(entry.get(_TOKENS, ()) for entry in spec.search.start_with)]
    return tuple(dict.fromkeys(token for tokens in lists for token in tokens))


def largest_sample(spec: Spec) -> int | None:
    samples = _values(spec, "data.max_train_examples")
    return None if None in samples else max(samples)


def _largest_shares(spec: Spec) -> dict[str, float]:
    return {name: max(_values(spec, share_key(name))) for name in spec.data.mix}


def _only_sample(spec: Spec, earlier: SweepInfo | None) -> int | None:
    """Return the size of the sample, if no trial of this sweep can have another. Then the rest need not be kept."""
    key = "data.max_train_examples"
    samples = {*_values(spec, key), *([earlier.data_sample] if earlier else [])}
    if len(samples) == 1 and not (earlier and key in earlier.swept):
        return samples.pop()
    return None


def _inspected(found: Preflight, models: list[ModelConfig], worker: Worker, reporter: Reporter) -> Preflight:
    inspected = dict(found.models)
    total = found.data.train_count
    for model in models:
        reporter.status(f"Reading {model.name}")
        job = protocol.Inspect(
            model=worker.put_model(model),
            tokens=_train_tokens(found.spec),
            train=worker.put_data(_file(found.data.train, found.data.train_digest)),
            held_out=found.held_out and worker.put_data(found.held_out),
            cutoffs=sorted(_values(found.spec, "data.cutoff_len")),
            eval_cutoff=found.eval_cutoff,
            takes=counted_for(found.spec),
        )
        inspected[model.name] = worker.ask(job, protocol.Inspected, partial(reporter.count, "Tokenizing", total=total))
    return replace(found, models=inspected)


def cut_as_text(found: Preflight, models: list[ModelConfig], worker: Worker, reporter: Reporter) -> Preflight:
    """Return the preflight with the held-out text cut to fit all of these models' tokenizers."""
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
    return _inspected(replace(found, held_out=held_out), models, worker, reporter)


def _refuse_what_cannot_train(found: Preflight, earlier: SweepInfo | None) -> None:
    spec = found.spec
    cutoff = max(_values(found.spec, "data.cutoff_len"))
    for name, model in found.models.items():
        if not model.counts[cutoff].examples:
            if model.train.floors:
                floor = f"it takes {min(model.train.floors)}"
            else:
                floor = "; ".join(model.train.unrendered)
            raise InputError(f"no training example keeps any answer at data.cutoff_len {cutoff}: {floor}")
        if model.held_out_counts and not model.held_out_counts.examples:
            raise InputError(f"no held-out example keeps any answer at data.eval_cutoff_len {found.eval_cutoff}")
        if model.held_out:
            refuse_unfit_held_out(spec, model.held_out, found.eval_cutoff)
        varies = len(_values(spec, _TOKENS)) > 1 or (earlier and _TOKENS in earlier.swept)
        if varies:
            added = model.facts.tokens.added
            if added:
                raise InputError(
                    f"{_TOKENS} cannot be swept here, nor differ between trials, since {name} lacks "
                    f"{', '.join(added)}, "
                    "and adding a token changes what the trials are scored on. Give it one value"
                )
        if _TOKENS in spec.space.keys and earlier and _TOKENS in earlier.settings and _TOKENS not in earlier.swept:
            raise InputError(f"space: {_TOKENS} was fixed in this sweep, and may have added tokens; use another name")
        for values in _variants(spec, name):
            config = found.resolve(spec.trial(values))
            model.facts.targets(config.adapter)  # refuses names that match nothing
            refuse_other_tokens(config.adapter, model.facts)
            _check_positions(found, config)


def _variants(spec: Spec, name: str) -> Iterator[dict[str, Any]]:
    """Yield each value of the keys that a model can refuse, as a trial of this model could have it."""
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
    positions = found.models[config.model.name].facts.positions
    if not positions:
        return
    prefix = config.adapter.virtual_tokens
    # The default cutoff is refused only when the data is really that long.
    asked = [cutoff for cutoff in (config.data.cutoff_len, found.eval_cutoff) if cutoff != _DEFAULT_CUTOFF]
    length = max([found.workload(config).longest + prefix, *asked])
    if length > positions:
        raise InputError(
            f"data.cutoff_len or data.eval_cutoff_len: {length:,} tokens is past the {positions:,} positions of "
            f"{config.model.name}. Set them to {positions - prefix:,} or less"
        )


def describe_counts(counts: Counts) -> str:
    return f"{counts.examples:,} examples, {counts.cut:,} cut, {counts.skipped:,} skipped"


def _file(path: Path, digest: str) -> protocol.DataFile:
    return protocol.DataFile(path=str(path), digest=digest)


def counted_remarks(*counts: Mapping[str, int]) -> Iterator[str]:
    for remark, count in sum(map(Counter, counts), Counter[str]()).items():
        yield f"{counted(count, 'record')}: {remark}"
