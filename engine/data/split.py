"""Reads a sweep's data once, splits and samples it, and keeps the result in a cache."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from engine.config import DataConfig
from engine.data.conversation import Conversation
from engine.data.groups import Keys, key_of, past_openings
from engine.data.readers.records import Tally, counted, suggestion
from engine.data.sources import Located, locate, read_located
from engine.data.spool import Kind, Mask, Spool, spool
from engine.digests import file_digest
from engine.errors import InputError

HELD_OUT_CAP = 256
READING = 2  # Raise it when the same files and settings would give other conversations, or another split.
_SETTINGS = {"prompt", "response", "system", "encoding", "max_train_examples", "max_eval_examples", "seed"}
_SETTINGS |= {"group_by"}
_USUAL_SHARE = 0.1
_FEW = 4


class PreparedData(BaseModel):
    """Files of `Conversation.to_json()` lines. The digests cover their content and nothing else."""

    model_config = ConfigDict(frozen=True)

    train: Path
    eval: Path | None
    train_count: int
    eval_count: int
    train_digest: str
    eval_digest: str
    """With no held-out data, the digest of no content."""
    digest: str
    skipped: dict[str, int]
    notices: list[str]
    train_kinds: dict[Kind, int]
    """Before `max_train_examples` takes its sample. `good` counts the answers that have no rejected one."""
    eval_groups: list[int]
    """For each held-out line, the key of its cell in `data.group_by`, or 0. Empty without that setting."""
    corrections: list[str]
    """How this reading may differ from the first release's."""

    def read_differently(self, reading: int) -> str | None:
        """Why a sweep that was made under that `READING` has another digest, even if its files are unchanged."""
        if reading == READING or not self.corrections:
            return None
        return f"finesweep reads this data differently now than when the sweep was made ({'; '.join(self.corrections)})"


def prepare(
    config: DataConfig, cache: Path, progress: Callable[[int], None] | None = None, keep_bad: bool = False
) -> PreparedData:
    """The training and held-out conversations. `progress` gets the number of records read so far.

    Answers that are marked as bad are skipped and counted, unless `keep_bad`.
    """
    tally = Tally()
    train = locate(config.train, tally)
    given = [] if config.eval == "none" or isinstance(config.eval, float) else locate(config.eval, tally)
    unread = tally.notices()
    key = _cache_key(config, train, given, unread, keep_bad)
    manifest = cache / f"{key}.json"
    if prepared := _cached(manifest):
        return prepared

    cache.mkdir(parents=True, exist_ok=True)
    # Every file is written aside and renamed, and equal names mean equal content, so writers need no lock.
    with TemporaryDirectory(prefix="partial-", dir=cache) as folder:
        scratch = Path(folder)
        rows, held_out = (read_located(located, config, tally, keep_bad) for located in (train, given))
        prepared = _build(config, rows, held_out if given else None, scratch, tally, progress or (lambda _: None))
        if key != _cache_key(config, train, given, unread, keep_bad):
            raise InputError("a data file changed while it was being read. Try again when it is complete.")
        (scratch / "manifest").write_text(prepared.model_dump_json(), encoding="utf-8")
        (scratch / "manifest").replace(manifest)
    return prepared


def sampled(whole: PreparedData, most: int | None, seed: int) -> PreparedData:
    """What `prepare` would give for this `max_train_examples`, with no file read. The notices stay `whole`'s."""
    chosen = _sample(np.ones(whole.train_count, dtype=bool), most, seed)
    if chosen.all():
        return whole
    with TemporaryDirectory(prefix="partial-", dir=whole.train.parent) as scratch:
        path, digest = _publish(whole.train, chosen, Path(scratch))
    changes = {"train": path, "train_count": int(chosen.sum()), "train_digest": digest}
    return whole.model_copy(update=changes | {"digest": _joint_digest(digest, whole.eval_digest)})


def _joint_digest(train: str, held_out: str) -> str:
    return hashlib.sha256(f"{train} {held_out}".encode()).hexdigest()


def _cache_key(
    config: DataConfig, train: list[Located], given: list[Located], notices: list[str], keep_bad: bool
) -> str:
    """Paths are in the key because notices quote them. Moved data is read again, into the same files."""

    def described(place: Located) -> object:
        return place.source.model_dump(), [(str(path), file_digest(path)) for path in place.files]

    held_out = [described(place) for place in given] or config.eval
    facts = [READING, config.model_dump(include=_SETTINGS), list(map(described, train)), held_out, notices]
    return hashlib.sha256(json.dumps([*facts, keep_bad], sort_keys=True).encode()).hexdigest()


def _cached(manifest: Path) -> PreparedData | None:
    try:
        prepared = PreparedData.model_validate_json(manifest.read_bytes())
        # The cache may have been moved, or damaged.
        train = manifest.with_name(prepared.train.name)
        held_out = prepared.eval and manifest.with_name(prepared.eval.name)
        if file_digest(train) != prepared.train_digest or (held_out and file_digest(held_out) != prepared.eval_digest):
            return None
    except (FileNotFoundError, ValidationError):
        return None
    return prepared.model_copy(update={"train": train, "eval": held_out})


def _build(
    config: DataConfig,
    train: Iterable[Conversation],
    given: Iterable[Conversation] | None,
    scratch: Path,
    tally: Tally,
    progress: Callable[[int], None],
) -> PreparedData:
    source = eval_source = spool(train, scratch / "train", config.seed, progress)
    in_train, in_eval = source.everything(), ~source.everything()
    if isinstance(config.eval, float):
        in_train, in_eval = _hold_out(_together(source, config.eval, config, tally), config.eval, config, tally)
    elif given:
        before = len(source.prompts)
        eval_source = spool(given, scratch / "eval", config.seed, lambda count: progress(before + count))
        in_eval = _sample(eval_source.everything(), config.max_eval_examples, config.seed)
    train_kinds = source.count_kinds(in_train)
    in_train = _sample(in_train, config.max_train_examples, config.seed)
    for notice in _leaks(source, in_train, eval_source, in_eval, config):
        tally.remark(notice)
    train_path, train_digest = _publish(source.path, in_train, scratch)
    eval_path, eval_digest = (
        _publish(eval_source.path, in_eval, scratch) if in_eval.any() else (None, hashlib.sha256().hexdigest())
    )
    return PreparedData(
        train=train_path,
        eval=eval_path,
        train_count=int(in_train.sum()),
        eval_count=int(in_eval.sum()),
        train_digest=train_digest,
        eval_digest=eval_digest,
        digest=_joint_digest(train_digest, eval_digest),
        skipped=dict(tally.skipped),
        notices=tally.notices(),
        train_kinds=train_kinds,
        eval_groups=eval_source.groups[in_eval].tolist() if config.group_by else [],
        corrections=list(tally.corrections),
    )


def _together(source: Spool, share: float, config: DataConfig, tally: Tally) -> Keys:
    """Equal for the examples that stay on one side."""
    keys = _prompts([source], share, config.seed)
    if config.group_by:
        if not source.groups.any():
            raise InputError(
                f"data.group_by: no row of data.train has a value in a column {config.group_by!r}."
                + suggestion(config.group_by, tally.columns - {config.group_by})
            )
        if empty := int((source.groups == 0).sum()):
            tally.remark(f"Split {counted(empty, 'example')} by the prompt, as {config.group_by!r} is empty there")
        return np.where(source.groups == 0, keys, source.groups)
    if parted := int((keys != source.prompts).sum()):
        tally.correct("conversations that only open alike are no longer kept on one side of the split")
        tally.remark(f"Split {counted(parted, 'conversation')} by later prompts too, as so many open with the same one")
    return keys


def _prompts(spools: list[Spool], share: float, seed: int) -> Keys:
    """An opening that more examples share than could be held out does not make them the same."""
    keys = np.concatenate([one.prompts for one in spools])
    if not any(one.goes_on for one in spools):
        return keys
    most = min(max(round(max(share, _USUAL_SHARE) * len(keys)), _FEW), HELD_OUT_CAP, len(keys) - 1)
    return past_openings(keys, [one.path for one in spools], most, seed)


def _leaks(source: Spool, in_train: Mask, eval_source: Spool, in_eval: Mask, config: DataConfig) -> Iterator[str]:
    """What the held-out examples share with those that are trained on."""

    def shared(trained: Keys, held_out: Keys) -> int:
        return int((np.isin(held_out[in_eval], trained[in_train]) & (held_out[in_eval] != 0)).sum())

    if not in_eval.any():
        return
    of_all, given = f"of {counted(int(in_eval.sum()), 'example')}", eval_source is not source
    flattered = "so the scores will look better than they are"
    if given or config.group_by:
        keys = _prompts([source, eval_source] if given else [source], _USUAL_SHARE, config.seed)
        if count := shared(keys[: len(in_train)], keys[-len(in_eval) :]):
            yield f"data.eval overlaps data.train: the prompt of {count:,} {of_all} is also trained on, {flattered}"
    if count := shared(source.groups, eval_source.groups):
        yield f"data.eval overlaps data.train: the {config.group_by!r} of {count:,} {of_all} is in both, {flattered}"
    count = shared(source.answers, eval_source.answers)
    if 2 * count > np.count_nonzero(eval_source.answers[in_eval]) and not source.labelled:
        yield (
            f"Most held-out answers ({count:,} {of_all}) also occur in training, so the scores reward recalling them. "
            "If rows are rewordings of one another, keep them on one side with data.group_by"
        )


def _hold_out(prompts: Keys, share: float, config: DataConfig, tally: Tally) -> tuple[Mask, Mask]:
    """Which examples to train on, and which to score."""
    groups, sizes = np.unique(prompts, return_counts=True)  # In the order of their seeded hashes, which is a shuffle.
    same = repr(config.group_by) if config.group_by else "prompt"
    if len(groups) < 2:
        what = "there is only one example" if len(prompts) == 1 else f"all {len(prompts):,} examples have one {same}"
        raise InputError(
            f"data.eval: cannot hold out a share of data.train, because {what}. "
            "Add examples, set data.eval to a file, or set it to none."
        )
    wanted = min(max(1, round(share * len(prompts))), len(prompts) - 1)
    cap = config.max_eval_examples or HELD_OUT_CAP
    held_out = np.isin(prompts, groups[_fill(sizes, min(wanted, cap))])
    scored = _sample(held_out, cap, config.seed)
    if wanted > cap and not config.max_eval_examples:
        tally.remark(
            f"Held out {counted(int(scored.sum()), 'example')}, not {wanted:,}: a share is capped at {cap} "
            "to keep scoring quick. Set data.max_eval_examples to change that"
        )
    if unused := int(held_out.sum() - scored.sum()):
        tally.remark(f"Left out {counted(unused, 'example')} with a held-out {same}, beyond the {cap:,} to be scored")
    return ~held_out, scored


def _fill(sizes: NDArray[np.intp], room: int) -> Mask:
    """Takes the groups in order, passing over those that no longer fit. If none fits, takes the smallest."""
    taken = np.zeros(len(sizes), dtype=bool)
    while len(fitting := np.flatnonzero(~taken & (sizes <= room))[:room]):
        fitting = fitting[np.cumsum(sizes[fitting]) <= room]
        taken[fitting] = True
        room -= int(sizes[fitting].sum())
    if not taken.any():
        taken[sizes.argmin()] = True
    return taken


def _sample(among: Mask, most: int | None, seed: int) -> Mask:
    if most is None or among.sum() <= most:
        return among
    # Unlike the newer generators, RandomState gives the same stream in every numpy release.
    shuffled = np.random.RandomState(key_of(str(seed)) % 2**32).permutation(np.flatnonzero(among))
    chosen = np.zeros_like(among)
    chosen[shuffled[:most]] = True
    return chosen


def _publish(source: Path, chosen: Mask, scratch: Path) -> tuple[Path, str]:
    """Moves the chosen lines into the cache, in file order, under their digest."""
    partial = scratch / "chosen"
    with source.open("rb") as lines, partial.open("wb") as file:
        file.writelines(line for line, keep in zip(lines, chosen, strict=True) if keep)
    digest = file_digest(partial)
    return partial.replace(scratch.with_name(f"{digest}.jsonl")), digest
