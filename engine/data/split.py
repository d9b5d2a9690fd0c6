"""Reads a sweep's data once, splits and samples it, and keeps the result in a cache."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from engine.config import DataConfig
from engine.data import code_digest
from engine.data.conversation import Conversation
from engine.data.groups import (
    HELD_OUT_CAP,
    GroupedFile,
    Keys,
    Mask,
    Origins,
    find_overlap,
    group_numbers,
    key_of,
    past_openings,
    prompt_keys,
    same_prompts,
)
from engine.data.other_files import held_out_sources, read_alone, with_system_prompt
from engine.data.readers.records import Tally, suggestion
from engine.data.seen import Seen
from engine.data.sources import Located, locate, locate_training, read_located
from engine.data.spool import Kind, Spool, spool
from engine.data.wording import Wording, with_bare_templates
from engine.errors import InputError
from engine.files import file_digest
from engine.serving import SystemPrompt
from engine.units import counted

_SETTINGS = {"prompt", "response", "system", "encoding", "max_train_examples", "max_eval_examples", "seed"}
_SETTINGS |= {"group_by"}


@dataclass(frozen=True)
class SplitRules:
    """What decides a held-out share, besides the settings."""

    exact: bool = False
    """Keep only identical prompts together, or only identical cells, as a stored sweep may have done."""
    never_held_out: Seen = field(default_factory=Seen)
    """What `adapter.init_from` was trained on."""
    wordings: tuple[Wording, ...] | None = None
    """The bare wordings in which examples are told apart. None is the data's own. With (), the text as written."""


class PreparedData(BaseModel):
    """Files of `Conversation.to_json()` lines. The digests cover their content and nothing else."""

    model_config = ConfigDict(frozen=True)

    train: Path
    eval: Path | None
    train_count: int
    eval_count: int
    train_digest: str
    eval_digest: str
    """This is the digest of empty content when there is no held-out data."""
    digest: str
    skipped: dict[str, int]
    notices: list[str]
    train_kinds: dict[Kind, int]
    """Before `max_train_examples` takes its sample. `good` counts the answers that have no rejected one."""
    train_origins: Path
    eval_origins: Path
    """See `GroupedFile`."""
    system_prompt: SystemPrompt
    eval_overlap: int
    """The held-out examples whose prompt or group is also trained on."""
    eval_is_capped: bool
    """A higher `max_eval_examples` would hold out more."""
    eval_recalled: int = 0
    """The held-out answers that also occur in training, if most do and they are no labels."""
    unmixed: Path | None = None
    """Where `data.mix` has added to `train`: the file without those examples."""

    @property
    def training(self) -> GroupedFile:
        return GroupedFile(self.train, self.train_origins)

    @property
    def held_out(self) -> GroupedFile | None:
        return GroupedFile(self.eval, self.eval_origins) if self.eval else None


def prepare(
    config: DataConfig,
    cache: Path,
    progress: Callable[[int], None] | None = None,
    keep_bad: bool = False,
    split: SplitRules | None = None,
    like: Path | None = None,
) -> PreparedData:
    """Return the training and held-out conversations. `progress` gets the number of records read so far.

    Answers that are marked as bad are skipped and counted, unless `keep_bad`. `like` is another
    `PreparedData.train`, whose spelling of class labels wins.
    """
    if not isinstance(config.eval, float):
        split = SplitRules(wordings=())
    split = split or SplitRules()
    wordings = (Wording.of(config).bare,) if split.wordings is None else split.wordings
    tally = Tally()
    train = locate_training(config, tally)
    if config.eval == "none" or isinstance(config.eval, float):
        given = []
    else:
        given = locate(held_out_sources(config), tally)
    never_held_out = hashlib.sha256(split.never_held_out.to_bytes()).hexdigest()
    options: list[object] = [tally.notices(), keep_bad, split.exact, never_held_out, like and like.name]
    options += [wording.key for wording in wordings]
    key = _cache_key(config, train, given, options)
    manifest = cache / f"{key}.json"
    prepared = _cached(manifest)
    if prepared:
        return prepared

    def read_given(system_prompt: str | None) -> Iterator[Conversation]:
        return read_located(given, with_system_prompt(config, system_prompt), tally, keep_bad, like=train)

    def read_bare(wording: Wording) -> Iterator[Conversation] | None:
        places = list(map(with_bare_templates, train))
        if wording == Wording.of(config) and places == train:
            return None
        return read_located(places, wording.applied_to(config), Tally(), keep_bad)

    cache.mkdir(parents=True, exist_ok=True)
    # Every file is written aside and renamed, and equal names mean equal content, so writers need no lock.
    with TemporaryDirectory(prefix="partial-", dir=cache) as folder:
        scratch = Path(folder)
        prepared = _build(
            config,
            train=read_located(train, config, tally, keep_bad, like=like or ()),
            given=read_given if given else None,
            bare=list(map(read_bare, wordings)),
            scratch=scratch,
            tally=tally,
            progress=progress or (lambda _: None),
            split=split,
        )
        if key != _cache_key(config, train, given, options):
            raise InputError("a data file changed while it was being read. Try again when it is complete.")
        (scratch / "manifest").write_text(prepared.model_dump_json(), encoding="utf-8")
        (scratch / "manifest").replace(manifest)
    return prepared


def retain_config(config: DataConfig) -> DataConfig:
    """Return the settings that read `data.retain`. Every trial scores it, so it is capped as a held-out share is."""
    assert config.retain
    most = max(HELD_OUT_CAP, config.max_eval_examples or 0)
    return read_alone(config, config.retain, max_train_examples=most, seed=config.seed)


def sampled(whole: PreparedData, most: int | None, seed: int) -> PreparedData:
    """Return what `prepare` would give for this `max_train_examples`, with no file read.

    The notices stay `whole`'s, and so does `eval_recalled`, which one of them states.
    """
    chosen = sample_of(np.ones(whole.train_count, dtype=bool), most, seed)
    if chosen.all():
        return whole
    with TemporaryDirectory(prefix="partial-", dir=whole.train.parent) as scratch:
        path, digest = _publish(whole.train, chosen, Path(scratch))
        origins = publish_origins(whole.training.origin_keys()[chosen], Path(scratch))
    changes = {"train": path, "train_origins": origins, "train_count": int(chosen.sum()), "train_digest": digest}
    return whole.model_copy(update=changes | {"digest": joint_digest(digest, whole.eval_digest)})


def joint_digest(train: str, held_out: str) -> str:
    return hashlib.sha256(f"{train} {held_out}".encode()).hexdigest()


def _cache_key(config: DataConfig, train: list[Located], given: list[Located], options: list[object]) -> str:
    """Digest all that decides the prepared data.

    Paths are in the key because notices quote them. Moved data is read again, into the same files.
    """

    def described(place: Located) -> object:
        return place.source.model_dump(), [(str(path), file_digest(path)) for path in place.files]

    held_out = [described(place) for place in given] or config.eval
    facts = [code_digest(), config.model_dump(include=_SETTINGS), list(map(described, train)), held_out, options]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _cached(manifest: Path) -> PreparedData | None:
    try:
        prepared = PreparedData.model_validate_json(manifest.read_bytes())
        # The cache may have been moved, or damaged. Each of its files is named after its digest.
        files = {name: manifest.with_name(path.name) for name, path in prepared if isinstance(path, Path)}
        if any(file_digest(path) != path.stem for path in files.values()):
            return None
    except (FileNotFoundError, ValidationError):
        return None
    return prepared.model_copy(update=files)


def _build(
    config: DataConfig,
    train: Iterable[Conversation],
    given: Callable[[str | None], Iterable[Conversation]] | None,
    bare: Sequence[Iterable[Conversation] | None],
    scratch: Path,
    tally: Tally,
    progress: Callable[[int], None],
    split: SplitRules,
) -> PreparedData:
    """Read, split and sample the data, and put the result in the cache.

    `given` reads the files in `data.eval`, with the system prompt that all of training has. `bare` is the training data
    in each wording that decides the split, or None where that is `train` itself.
    """
    source = eval_source = spool(train, scratch / "train", config, progress)
    in_train = source.everything()
    in_eval = ~source.everything()
    is_capped = False
    if isinstance(config.eval, float):
        is_capped = round(config.eval * len(in_train)) > (config.max_eval_examples or HELD_OUT_CAP)
        readings = [
            source if one is None else spool(one, scratch / f"bare-{at}", config, progress)
            for at, one in enumerate(bare)
        ]
        keys = _split_keys(source, readings or [source], config, split, tally)
        source.origins.tofile(scratch / "origins")
        seen = split.never_held_out.among(GroupedFile(source.path, scratch / "origins"))
        in_train, in_eval = _hold_out(keys, seen, config.eval, config, tally)
        is_capped &= (~np.isin(keys, keys[seen])).sum() > in_eval.sum()
    elif given:
        before = len(source.prompts)
        conversations = given(source.system_prompt.text)
        eval_source = spool(conversations, scratch / "eval", config, lambda count: progress(before + count))
        in_eval = sample_of(eval_source.everything(), config.max_eval_examples, config.seed)
        is_capped = not in_eval.all()
    train_kinds = source.count_kinds(in_train)
    in_train = sample_of(in_train, config.max_train_examples, config.seed)
    train_path, train_digest = _publish(source.path, in_train, scratch)
    eval_path, eval_digest = (
        _publish(eval_source.path, in_eval, scratch) if in_eval.any() else (None, hashlib.sha256().hexdigest())
    )
    train_origins = publish_origins(source.origins[in_train], scratch)
    eval_origins = publish_origins(eval_source.origins[in_eval], scratch)
    overlapping = 0
    if eval_path and (given or config.group_by or split.exact or any(bare)):  # any other split has no overlap
        trained = GroupedFile(train_path, train_origins)
        scored = GroupedFile(eval_path, eval_origins)
        overlap = find_overlap(trained, scored, with_system=source.system_prompt.varies)
        overlapping = overlap.either
        for notice in overlap.notices("data.eval", "data.train", config.group_by):
            tally.remark(notice)
    recalled = (
        0 if source.labelled else _recalled_answers(source.answers[in_train], eval_source.answers[in_eval], tally)
    )
    return PreparedData(
        train=train_path,
        eval=eval_path,
        train_count=int(in_train.sum()),
        eval_count=int(in_eval.sum()),
        train_digest=train_digest,
        eval_digest=eval_digest,
        digest=joint_digest(train_digest, eval_digest),
        skipped=dict(tally.skipped),
        notices=tally.notices(),
        train_kinds=train_kinds,
        train_origins=train_origins,
        eval_origins=eval_origins,
        system_prompt=source.system_prompt,
        eval_overlap=overlapping,
        eval_is_capped=bool(is_capped),
        eval_recalled=recalled,
    )


def _split_keys(source: Spool, readings: Sequence[Spool], config: DataConfig, split: SplitRules, tally: Tally) -> Keys:
    """Return a key for each example of `source`, which is equal for those that any of the readings shows to be one."""
    share = config.eval
    assert isinstance(share, float)

    def keys_in(reading: Spool) -> Keys:
        keys = _shuffling_keys(reading, share, config, tally)
        if not split.exact:
            groups = group_numbers(same_prompts([reading.path], share), reading.origins["cell"], share)
            keys = _lowest_of_each(keys, groups)
        return _by_record(keys, reading.origins["row"], source.origins["row"])

    keys, *others = map(keys_in, readings)
    for other in others:
        keys = _lowest_of_each(keys, group_numbers(other, keys, share))
    return keys


def _by_record(keys: Keys, their_records: Keys, records: Keys) -> Keys:
    """Return the keys in the order of `records`. One that the other reading has skipped is its own key."""
    if np.array_equal(their_records, records):
        return keys
    found = dict(zip(their_records.tolist(), keys.tolist(), strict=True))
    return np.array([found.get(record, record) for record in records.tolist()], np.uint64)


def _shuffling_keys(source: Spool, share: float, config: DataConfig, tally: Tally) -> Keys:
    """Return seeded keys whose order decides what is held out. They are equal for identical prompts, or cells."""
    keys = source.prompts
    if source.goes_on:
        keys = past_openings(keys, [source.path], share, partial(prompt_keys, seed=config.seed))
    if config.group_by:
        if not source.groups.any():
            raise InputError(
                f"data.group_by: no row of data.train has a value in a column {config.group_by!r}."
                + suggestion(config.group_by, tally.columns - {config.group_by})
            )
        empty = int((source.groups == 0).sum())
        if empty:
            tally.remark(f"Split {counted(empty, 'example')} by the prompt, as {config.group_by!r} is empty there")
        return np.where(source.groups == 0, keys, source.groups)
    parted = int((keys != source.prompts).sum())
    if parted:
        tally.remark(f"Split {counted(parted, 'conversation')} by later prompts too, as so many open with the same one")
    return keys


def _lowest_of_each(keys: Keys, groups: NDArray[np.intp]) -> Keys:
    """Give all of a group of examples the lowest of their keys, so that they stay on one side."""
    lowest = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]


def _recalled_answers(trained: Keys, held_out: Keys, tally: Tally) -> int:
    count = int((np.isin(held_out, trained) & (held_out != 0)).sum())
    if 2 * count <= np.count_nonzero(held_out):
        return 0
    tally.remark(
        f"Most held-out answers ({count:,} of {counted(len(held_out), 'example')}) also occur in training, so the "
        "scores reward recalling them. If rows are rewordings of one another, keep them on one side with "
        "data.group_by"
    )
    return count


def _hold_out(prompts: Keys, seen: Mask, share: float, config: DataConfig, tally: Tally) -> tuple[Mask, Mask]:
    """Return which examples to train on, and which to score. No group with a `seen` example is scored."""
    groups, sizes = np.unique(prompts, return_counts=True)  # In the order of their seeded hashes, which is a shuffle.
    same = repr(config.group_by) if config.group_by else "prompt"
    if len(groups) < 2:
        if len(prompts) == 1:
            what = "there is only one example"
        else:
            what = f"all {len(prompts):,} examples have one {same}"
        raise InputError(
            f"data.eval: cannot hold out a share of data.train, because {what}. "
            "Add examples, set data.eval to a file, or set it to none."
        )
    wanted = min(max(1, round(share * len(prompts))), len(prompts) - 1)
    cap = config.max_eval_examples or HELD_OUT_CAP
    is_new = ~np.isin(groups, prompts[seen])
    if not is_new.any():
        raise InputError(
            "data.eval: cannot hold out a share of data.train, because adapter.init_from was trained on all of it, "
            "and would be scored on what it remembers. Add new examples, set data.eval to a file, or set it to none."
        )
    held_out = np.isin(prompts, groups[is_new][_fill(sizes[is_new], min(wanted, cap))])
    scored = sample_of(held_out, cap, config.seed)
    new = int(sizes[is_new].sum())
    if seen.any():
        tally.remark(
            f"Held out {scored.sum():,} of the {counted(new, 'example')} that adapter.init_from was not trained on, "
            f"and none of the other {len(prompts) - new:,}"
        )
    if min(wanted, new) > cap and not config.max_eval_examples:
        tally.remark(
            f"Held out {counted(int(scored.sum()), 'example')}, not {wanted:,}: a share is capped at {cap} "
            "to keep scoring quick. Set data.max_eval_examples to change that"
        )
    unused = int(held_out.sum() - scored.sum())
    if unused:
        tally.remark(f"Left out {counted(unused, 'example')} with a held-out {same}, beyond the {cap:,} to be scored")
    return ~held_out, scored


def _fill(sizes: NDArray[np.intp], room: int) -> Mask:
    """Take the groups in order, passing over those that no longer fit. If none fits, take the smallest."""
    taken = np.zeros(len(sizes), dtype=bool)
    while len(fitting := np.flatnonzero(~taken & (sizes <= room))[:room]):
        fitting = fitting[np.cumsum(sizes[fitting]) <= room]
        taken[fitting] = True
        room -= int(sizes[fitting].sum())
    if not taken.any():
        taken[sizes.argmin()] = True
    return taken


def sample_of(among: Mask, most: int | None, seed: int) -> Mask:
    if most is None or among.sum() <= most:
        return among
    # Unlike the newer generators, RandomState gives the same stream in every numpy release.
    shuffled = np.random.RandomState(key_of(str(seed)) % 2**32).permutation(np.flatnonzero(among))
    chosen = np.zeros_like(among)
    chosen[shuffled[:most]] = True
    return chosen


def _publish(source: Path, chosen: Mask, scratch: Path) -> tuple[Path, str]:
    with source.open("rb") as lines:
        return publish((line for line, keep in zip(lines, chosen, strict=True) if keep), scratch)


def publish(lines: Iterable[bytes], scratch: Path) -> tuple[Path, str]:
    """Put these lines into the cache, under their digest."""
    aside = scratch / "chosen"
    with aside.open("wb") as file:
        file.writelines(lines)
    digest = file_digest(aside)
    return aside.replace(scratch.with_name(f"{digest}.jsonl")), digest


def publish_origins(origins: Origins, scratch: Path) -> Path:
    """Put the origins in the cache. They have their own file, since the data's digest must not cover them."""
    aside = scratch / "chosen"
    origins.tofile(aside)
    return aside.replace(scratch.with_name(f"{file_digest(aside)}.origins"))
