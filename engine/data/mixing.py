"""`data.mix`: other sources that are added to the training examples, each up to its share of them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from engine.config import DataConfig, share_key
from engine.data.groups import ORIGIN, Mask, same_prompts
from engine.data.other_files import read_alone
from engine.data.split import (
    PreparedData,
    SplitRules,
    joint_digest,
    prepare,
    publish,
    publish_origins,
    retain_config,
    sample_of,
)
from engine.errors import InputError
from engine.units import counted


@dataclass(frozen=True)
class MixSource:
    data: PreparedData
    usable: Mask
    """Its examples whose prompt is not scored, in the held-out data or in `data.retain`."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data.train_digest.encode() + self.usable.tobytes()).hexdigest()

    def lines(self, count: int, seed: int) -> Iterator[bytes]:
        """Yield this many examples. A smaller count is part of a larger one, and a short source repeats."""
        rounds, rest = divmod(count, int(self.usable.sum()))
        times = rounds * self.usable + sample_of(self.usable, rest, seed)
        with self.data.train.open("rb") as lines:
            for line, own in zip(lines, times, strict=True):
                yield from repeat(line, own)


@dataclass(frozen=True)
class Mix:
    sources: dict[str, MixSource]
    seed: int

    @classmethod
    def read(
        cls, config: DataConfig, own: PreparedData, cache: Path, progress: Callable[[int], None] | None, keep_bad: bool
    ) -> Self:
        scored = [own.eval] if own.eval else []
        if config.mix and config.retain:
            scored.append(prepare(retain_config(config), cache, progress).train)
        sources = {}
        for name, source in config.mix.items():
            try:
                data = prepare(read_alone(config, source.model_copy(update={"share": 0})), cache, progress, keep_bad)
            except InputError as error:
                raise InputError(f"data.mix.{name}, which is read by its own shape or templates: {error}") from None
            prompts, others = np.split(same_prompts([data.train, *scored], with_system=False), [data.train_count])
            sources[name] = MixSource(data, usable=~np.isin(prompts, others))
            if not sources[name].usable.any():
                raise InputError(
                    f"data.mix.{name}: all of its prompts are scored, in the held-out data or data.retain, so none "
                    "can be trained on. Give it other examples"
                )
        return cls(sources, config.seed)

    def into(self, own: PreparedData, shares: Mapping[str, float]) -> PreparedData:
        """Return the data with these shares of its training examples from the sources. Nothing else changes."""
        counts = _counts(own.train_count, shares)
        if not any(counts.values()):
            return own
        added = (self.sources[name].lines(count, self.seed) for name, count in sorted(counts.items()))
        total = own.train_count + sum(counts.values())
        with TemporaryDirectory(prefix="partial-", dir=own.train.parent) as scratch, own.train.open("rb") as lines:
            path, digest = publish(chain(lines, *added), Path(scratch))
            unknown = np.zeros(total - own.train_count, ORIGIN)
            origins = publish_origins(np.concatenate([own.training.origin_keys(), unknown]), Path(scratch))
        changes = {"train": path, "train_origins": origins, "train_count": total, "train_digest": digest}
        return own.model_copy(update=changes | {"digest": joint_digest(digest, own.eval_digest), "unmixed": own.train})

    def notices(self, own_count: int, shares: Mapping[str, float]) -> Iterator[str]:
        for name, count in _counts(own_count, shares).items():
            source = self.sources[name]
            usable = int(source.usable.sum())
            yield from (f"data.mix.{name}: {notice}" for notice in source.data.notices)
            if usable < source.data.train_count:
                left_out = counted(source.data.train_count - usable, "example")
                yield f"data.mix.{name}: left out {left_out} whose prompt is held out, or scored in data.retain"
            if count > usable:
                yield f"data.mix.{name}: a share of {shares[name]:g} takes {count:,} examples, so its {usable:,} repeat"


def _counts(own_count: int, shares: Mapping[str, float]) -> dict[str, int]:
    rest = 1 - sum(shares.values())
    if rest <= 0:
        raise InputError(f"{' and '.join(map(share_key, shares))} leave no share for data.train")
    return {name: max(1, round(own_count * share / rest)) if share else 0 for name, share in shares.items()}


def prepare_trial(
    config: DataConfig, cache: Path, progress: Callable[[int], None], keep_bad: bool, split: SplitRules | None = None
) -> PreparedData:
    """Return what one trial trains and is scored on."""
    own = prepare(config, cache, progress, keep_bad, split)
    return Mix.read(config, own, cache, progress, keep_bad).into(own, config.shares)
