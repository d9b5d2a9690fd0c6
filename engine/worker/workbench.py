"""What a worker keeps warm between jobs: outlines, tokens, and one base model."""

import shutil
import uuid
from collections.abc import Hashable
from itertools import product
from pathlib import Path

import torch

from engine.config import ModelConfig
from engine.data.tokens import Tokens, tokenize
from engine.model.base import Base
from engine.model.chat_settings import chosen_template, prints_date
from engine.model.loading import Outline, load_outline, load_weights, set_int8_threshold, weight_checksums
from engine.model.score_cache import ScoreCache
from engine.model.vocabulary import refuse_rowless
from engine.protocol import DataFile
from engine.training.meter import Meter
from engine.worker import hardware
from engine.worker.channel import Channel


class Workbench:
    def __init__(self, device: torch.device, channel: Channel, scratch: Path, cache: Path) -> None:
        self.torch_device, self.channel = device, channel
        self.device = hardware.describe(device)
        self.meter = Meter(device)
        self._outputs, self._cache = scratch / "outputs", cache
        self._outlines: dict[Hashable, Outline] = {}
        self._tokens: dict[tuple[str, str, int], Tokens] = {}
        self._bases: dict[ModelConfig, Base] = {}
        self._checksums: dict[str, int] = {}
        """Those of the warm base's weights, as they were loaded."""
        # What each base and reference scored outlasts its weights, since a sweep may come back to it.
        self._scores: dict[ModelConfig, ScoreCache] = {}

    def outline(self, model: ModelConfig) -> Outline:
        # By its text, since a file may change under a warm worker.
        model = model.model_copy(update={"chat_template": chosen_template(model)})
        key = model.name, model.tokens, model.chat_template, repr(model.template_options)
        if (key, model.revision, model.template_date) not in self._outlines:
            outline = load_outline(model)
            # Later jobs name the commit that this one resolved, and no date unless the template prints it.
            days = [model.template_date] + [None] * (not prints_date(outline.chat.tokenizer))
            for revision, day in product((model.revision, outline.facts.revision), days):
                self._outlines[key, revision, day] = outline
        return self._outlines[key, model.revision, model.template_date]

    def tokens(self, file: DataFile, outline: Outline) -> Tokens:
        key = file.digest, outline.vocabulary_digest, outline.chat.rendering
        if key not in self._tokens:
            self.channel.enter("data")
            self._tokens[key] = tokenize(file, outline.chat, outline.vocabulary_digest, self._cache, self.channel.beat)
        refuse_rowless(self._tokens[key].ids, outline.chat.tokenizer, outline.facts.vocabulary)
        return self._tokens[key]

    def base(self, model: ModelConfig) -> Base:
        key = model.model_copy(update={"int8_threshold": 0.0})
        if key in self._bases:
            self._forget_changed_base()
        if key not in self._bases:
            self.drop_base()
            outline = self.outline(model)
            weights = load_weights(model, outline.facts, self.torch_device)
            self._bases[key] = Base(weights, outline, self.device, scores=self._scores.setdefault(key, ScoreCache()))
            self._checksums = weight_checksums(weights)
        set_int8_threshold(self._bases[key].model, model.int8_threshold)
        return self._bases[key]

    def fresh_base(self, model: ModelConfig, outline: Outline | None = None) -> Base:
        """Loaded anew and not kept, since stock `peft` changes it for good."""
        self.drop_base()
        outline = outline or self.outline(model)
        return Base(load_weights(model, outline.facts, self.torch_device), outline, self.device)

    def _forget_changed_base(self) -> None:
        """Drop the warm base and its scores if a trial has changed its weights, as loading some adapters does."""
        for key, base in list(self._bases.items()):
            if weight_checksums(base.model) != self._checksums:
                print("The last trial changed the base model's weights, so they are not used again")
                base.scores.clear()
                del self._bases[key]

    def drop_base(self) -> None:
        self._forget_changed_base()
        self._bases.clear()
        self.meter.release()

    def output(self) -> Path:
        """A new path for a file or folder that the orchestrator will fetch."""
        self._outputs.mkdir(parents=True, exist_ok=True)
        return self._outputs / uuid.uuid4().hex

    def clear_outputs(self) -> None:
        shutil.rmtree(self._outputs, ignore_errors=True)
