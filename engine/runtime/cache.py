"""What a worker keeps warm between jobs: each model's config and tokenizer, tokens, and one base model."""

from collections.abc import Hashable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from engine.config import ModelConfig
from engine.data.tokens import Tokens, tokenize
from engine.model import hub
from engine.model.base import Base, ScoreCache
from engine.model.chat_settings import chosen_template, prints_date
from engine.model.loading import ModelInfo, load_model_info, load_weights, set_int8_threshold, weight_checksums
from engine.model.vocabulary import refuse_rowless
from engine.planning.splitting import layers_for_inference
from engine.protocol import DataFile
from engine.runtime import hardware
from engine.runtime.channel import Channel
from engine.runtime.meter import Meter
from engine.runtime.workspace import Workspace


def _weights_key(model: ModelConfig) -> ModelConfig:
    """int8's threshold can be changed on weights that are loaded."""
    return model.model_copy(update={"int8_threshold": 0.0})


class WorkerCache(Workspace):
    def __init__(self, devices: Sequence[torch.device], channel: Channel, scratch: Path, cache: Path) -> None:
        """`devices` are the worker's own, then any that a model may be split over."""
        super().__init__(hardware.describe(*devices), channel, scratch)
        self.torch_devices = list(devices)
        self.meter = Meter(devices[0])
        self._cache = cache
        self._model_infos: dict[Hashable, ModelInfo] = {}
        self._tokens: dict[tuple[str, str], Tokens] = {}
        self._bases: dict[ModelConfig, Base] = {}
        self._layers: tuple[int, ...] = ()
        """How the warm base is split."""
        self._checksums: dict[str, int] = {}
        """The checksums of the warm base's weights, as they were loaded."""
        # What each base and reference scored outlasts its weights, since a sweep may come back to it.
        self._scores: dict[ModelConfig, ScoreCache] = {}

    def model_info(self, model: ModelConfig) -> ModelInfo:
        # By its text, since a file may change under a warm worker.
        model = model.model_copy(update={"chat_template": chosen_template(model)})
        key = model.name, model.tokens, model.chat_template, repr(model.template_options)
        if (key, model.revision, model.template_date) not in self._model_infos:
            model_info = load_model_info(model)
            # Later jobs name the commit that this one resolved, and no date unless the template prints it.
            days = [model.template_date]
            if not prints_date(model_info.chat.tokenizer):
                days.append(None)
            for revision, day in product((model.revision, model_info.facts.revision), days):
                self._model_infos[key, revision, day] = model_info
        return self._model_infos[key, model.revision, model.template_date]

    def tokens(self, file: DataFile, model_info: ModelInfo) -> Tokens:
        key = file.digest, model_info.vocabulary_digest
        if key not in self._tokens:
            self.channel.enter("data")
            self._tokens[key] = tokenize(
                file, model_info.chat, model_info.vocabulary_digest, self._cache, self.channel.heartbeat
            )
        refuse_rowless(self._tokens[key].ids, model_info.chat.tokenizer, model_info.facts.vocabulary)
        return self._tokens[key]

    def base(self, model: ModelConfig, layers: tuple[int, ...] = ()) -> Base:
        key = _weights_key(model)
        if key in self._bases:
            self._forget_changed_base()
        if key not in self._bases or layers != self._layers:
            self.drop_base()
            model_info = self.model_info(model)
            weights = self._load(model, model_info, layers)
            self._layers = layers
            self._bases[key] = Base(weights, model_info, self.device, scores=self.scores(model))
            self._checksums = weight_checksums(weights)
        set_int8_threshold(self._bases[key].model, model.int8_threshold)
        return self._bases[key]

    def scores(self, model: ModelConfig) -> ScoreCache:
        """Return what trials have found out about this base model, without loading it."""
        return self._scores.setdefault(_weights_key(model), ScoreCache())

    def fresh_base(self, model: ModelConfig, model_info: ModelInfo | None = None, to_dequantize: bool = False) -> Base:
        """Return a base that is loaded anew and not kept, since stock `peft` changes it for good."""
        self.drop_base()
        model_info = model_info or self.model_info(model)
        facts = model_info.facts
        if to_dequantize:  # it is placed by the room that it will need then
            facts = facts.model_copy(update={"quantized": "none"})
        layers = layers_for_inference(model, facts, self.device.memories)
        return Base(self._load(model, model_info, layers), model_info, self.device)

    def _load(self, model: ModelConfig, model_info: ModelInfo, layers: tuple[int, ...]) -> Any:
        with hub.reporting_download(model.name, self.channel.downloaded):
            return load_weights(model, model_info.facts, self.torch_devices, layers)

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
