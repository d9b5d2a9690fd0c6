"""Reads a sweep's data once, splits and samples it, and keeps the result in a cache."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from engine.config import DataConfig
from engine.data.conversation import Conversation
from engine.data.readers.records import Tally, counted
from engine.data.sources import Located, locate, read_located
from engine.digests import file_digest
from engine.errors import InputError

HELD_OUT_CAP = 256
_CACHE_VERSION = 1  # Raise it when the same files and settings would give other conversations.
_SETTINGS = {"prompt", "response", "system", "encoding", "max_train_examples", "max_eval_examples", "seed"}
_PROGRESS_EVERY = 1000

Mask = NDArray[np.bool_]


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


@dataclass(frozen=True)
class _Spool:
    """Conversations on disk, and eight bytes for each in memory."""

    path: Path
    prompts: NDArray[np.uint64]

    def everything(self) -> Mask:
        return np.ones(len(self.prompts), dtype=bool)


def prepare(config: DataConfig, cache: Path, progress: Callable[[int], None] | None = None) -> PreparedData:
    """The training and held-out conversations. `progress` gets the number of records read so far."""
    tally = Tally()
    train = locate(config.train, tally)
    given = [] if config.eval == "none" or isinstance(config.eval, float) else locate(config.eval, tally)
    unread = tally.notices()
    key = _cache_key(config, train, given, unread)
    manifest = cache / f"{key}.json"
    if prepared := _cached(manifest):
        return prepared

    cache.mkdir(parents=True, exist_ok=True)
    # Every file is written aside and renamed, and equal names mean equal content, so writers need no lock.
    with TemporaryDirectory(prefix="partial-", dir=cache) as folder:
        scratch = Path(folder)
        prepared = _build(config, train, given, scratch, tally, progress or (lambda _: None))
        if key != _cache_key(config, train, given, unread):
            raise InputError("a data file changed while it was being read. Try again when it is complete.")
        (scratch / "manifest").write_text(prepared.model_dump_json(), encoding="utf-8")
        (scratch / "manifest").replace(manifest)
    return prepared


def sampled(whole: PreparedData, most: int | None, seed: int) -> PreparedData:
    """What `prepare` would give for this `max_train_examples`, taken from an unsampled split and not from the files."""
    chosen = _sample(np.ones(whole.train_count, dtype=bool), most, seed)
    if chosen.all():
        return whole
    with TemporaryDirectory(prefix="partial-", dir=whole.train.parent) as scratch:
        path, digest = _publish(whole.train, chosen, Path(scratch))
    changes = {"train": path, "train_count": int(chosen.sum()), "train_digest": digest}
    return whole.model_copy(update=changes | {"digest": _joint_digest(digest, whole.eval_digest)})


def _joint_digest(train: str, held_out: str) -> str:
    return hashlib.sha256(f"{train} {held_out}".encode()).hexdigest()


def _cache_key(config: DataConfig, train: list[Located], given: list[Located], notices: list[str]) -> str:
    """Paths are in the key because notices quote them. Moved data is read again, into the same files."""

    def described(place: Located) -> object:
        return place.source.model_dump(), [(str(path), file_digest(path)) for path in place.files]

    held_out = [described(place) for place in given] or config.eval
    facts = [_CACHE_VERSION, config.model_dump(include=_SETTINGS), list(map(described, train)), held_out, notices]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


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
    train: list[Located],
    given: list[Located],
    scratch: Path,
    tally: Tally,
    progress: Callable[[int], None],
) -> PreparedData:
    source = eval_source = _spool(read_located(train, config, tally), scratch / "train", config.seed, progress)
    in_train, in_eval = source.everything(), ~source.everything()
    if isinstance(config.eval, float):
        in_train, in_eval = _hold_out(source.prompts, config.eval, config, tally)
    elif given:
        conversations, before = read_located(given, config, tally), len(source.prompts)
        eval_source = _spool(conversations, scratch / "eval", config.seed, lambda count: progress(before + count))
        in_eval = _sample(eval_source.everything(), config.max_eval_examples, config.seed)
    in_train = _sample(in_train, config.max_train_examples, config.seed)

    if given and (overlap := int(np.isin(eval_source.prompts[in_eval], source.prompts[in_train]).sum())):
        tally.remark(
            f"data.eval overlaps data.train: the prompt of {overlap:,} of {counted(int(in_eval.sum()), 'example')} "
            "is also trained on, so the scores will look better than they are"
        )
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
    )


def _spool(conversations: Iterable[Conversation], path: Path, seed: int, progress: Callable[[int], None]) -> _Spool:
    prompts = array("Q")
    with path.open("wb") as file:
        for conversation in conversations:
            file.write(f"{conversation.to_json()}\n".encode())
            prompts.append(_hash(f"{seed}\0{_prompt(conversation)}"))
            if len(prompts) % _PROGRESS_EVERY == 0:
                progress(len(prompts))
    progress(len(prompts))
    return _Spool(path, np.frombuffer(prompts, dtype=np.uint64))


def _prompt(conversation: Conversation) -> str:
    """All that comes before the first answer to a user; with no user, the whole text."""
    texts, asked = [], False
    for message in conversation.messages:
        if asked and message["role"] == "assistant":
            break
        asked |= message["role"] == "user"
        texts.append(message["content"].strip())
    return "\0".join(texts)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _hold_out(prompts: NDArray[np.uint64], share: float, config: DataConfig, tally: Tally) -> tuple[Mask, Mask]:
    """Which examples to train on, and which to score."""
    groups, sizes = np.unique(prompts, return_counts=True)  # In the order of their seeded hashes, which is a shuffle.
    if len(groups) < 2:
        what = "there is only one example" if len(prompts) == 1 else f"all {len(prompts):,} examples have one prompt"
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
        tally.remark(f"Left out {counted(unused, 'example')} with a held-out prompt, beyond the {cap:,} to be scored")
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
    shuffled = np.random.RandomState(_hash(str(seed)) % 2**32).permutation(np.flatnonzero(among))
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
