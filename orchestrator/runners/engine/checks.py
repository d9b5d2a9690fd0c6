"""What preflight refuses: data that does not suit the losses, and adapters that cannot be continued."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.config import TAKES, AdapterConfig, Takes, TrialConfig
from engine.data.conversation import read_conversations
from engine.data.mixing import Mix
from engine.data.split import PreparedData
from engine.errors import InputError
from engine.facts import Lengths, ModelFacts
from orchestrator.spec.loading import load_spec
from orchestrator.spec.objectives import monitor_metric
from orchestrator.spec.schema import Spec

_PAIRS = "rows with `chosen` and `rejected`"
_FEEDBACK = "answers with a `label` of true or false"

# With any other `init_lora_weights`, such as PiSSA's or OLoRA's, `peft` rewrites the base model as it loads an adapter.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def counted_for(spec: Spec) -> Takes:
    """Return the examples that the sweep's notices count: those of its most inclusive loss."""
    return max((TAKES[loss] for loss in spec.losses), key=("pairs", "good", "all").index)


def _needing_pairs(spec: Spec) -> str:
    return ", ".join(loss for loss in spec.losses if TAKES[loss] == "pairs")


def _kinds(data: PreparedData) -> tuple[int, int, int]:
    """Return the good answers, the bad ones and the pairs that are trained on."""
    kinds = Counter(data.train_kinds)
    if kinds.total() > data.train_count:
        sample = read_conversations(data.train, keep_bad=True)
        kinds = Counter("pair" if found.rejected else "bad" if found.bad else "good" for found in sample)
    return kinds["good"], kinds["bad"], kinds["pair"]


def refuse_unfit_training(spec: Spec, data: PreparedData) -> None:
    good, bad, pairs = _kinds(data)
    is_sample = data.train_count < sum(data.train_kinds.values())
    if is_sample:
        where = f"the sample of {data.train_count:,} (data.max_train_examples)"
    else:
        where = "data.train"
    losses = _needing_pairs(spec)
    if losses and not pairs:
        if bad:
            advice = f"It has {_FEEDBACK}: set train.loss: kto"
        else:
            advice = "Give it some, or set train.loss: sft"
        raise InputError(f"train.loss: {losses} needs {_PAIRS}, and {where} has none. {advice}")
    if not good + pairs:
        raise InputError(f"every answer in {where} is marked bad, so there is nothing to prefer to them")
    if "kto" in spec.losses and not bad + pairs:
        raise InputError(
            f"train.loss: kto needs bad answers beside the good ones, and {where} has none. Give it {_FEEDBACK}, "
            f"or {_PAIRS}; or set train.loss: sft"
        )


def refuse_unfit_mix(spec: Spec, mix: Mix) -> None:
    losses = _needing_pairs(spec)
    for name, source in mix.sources.items():
        if losses and not source.data.train_kinds["pair"]:
            raise InputError(
                f"train.loss: {losses} needs {_PAIRS}, and data.mix.{name} has none, so it would be skipped"
            )


def refuse_unfit_held_out(spec: Spec, held_out: Lengths, cutoff: int) -> None:
    named = (objective.name for objective in spec.search.objectives)
    if "preference_accuracy" not in (monitor_metric(spec.search.objectives, spec.losses), *named):
        return
    rows = zip(held_out.bad, held_out.rejected, held_out.floors, strict=False)
    if not any((bad or rejected) and floor <= cutoff for bad, rejected, floor in rows):
        raise InputError(
            f"preference_accuracy needs held-out {_PAIRS}, or {_FEEDBACK}, and no held-out example has a rejected or "
            f"bad answer within {cutoff:,} tokens. Give data.eval such a file or a larger share, or set "
            "search.objective: eval_loss"
        )


def unpaired_notices(spec: Spec, data: PreparedData) -> Iterator[str]:
    losses = _needing_pairs(spec)
    if losses:
        unpaired = sum(_kinds(data)[:2])
        if unpaired:
            yield f"train.loss: {losses} skips {unpaired:,} training examples that are not pairs"


def saved_settings(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        if not any(folder.glob("adapter_model.*")):
            raise ValueError("it has no weights")
        if saved["peft_type"] == "PREFIX_TUNING":
            return {"adapter.method": "prefix", "adapter.prefix_len": saved["num_virtual_tokens"]}
        if saved["peft_type"] != "LORA" or saved.get("modules_to_save"):
            raise ValueError("only LoRA, DoRA and prefix adapters, with no modules_to_save, can be continued")
        start = saved.get("init_lora_weights", True)
        if start not in _LEAVE_THE_BASE:
            raise ValueError(
                f"it was made with init_lora_weights={start!r}, and loading such an adapter can change the base "
                "model's weights. Save it as plain LoRA first, with `path_initial_model_for_weight_conversion` in "
                "peft's `save_pretrained`"
            )
        modules = saved["target_modules"] or []
        experts = ["experts"] if saved.get("target_parameters") else []
        if isinstance(modules, str):
            names = ["all"]
        else:
            names = sorted({name.rpartition(".")[2] for name in modules})
        return {
            "adapter.method": "dora" if saved.get("use_dora") else "lora",
            "adapter.targets": "all" if names + experts == ["all"] else names + experts,
            "adapter.rank": saved["r"],
            "adapter.alpha": saved["lora_alpha"],
            "adapter.rslora": saved.get("use_rslora", False),
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"adapter.init_from: {folder} is not an adapter that we can continue: {error}") from error


def refuse_other_tokens(adapter: AdapterConfig, facts: ModelFacts) -> None:
    """Refuse `train_tokens` that are not those of `adapter.init_from`, whose folder has only their ids."""
    if not adapter.init_from:
        return
    saved = json.loads(Path(adapter.init_from, "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    rows = sorted({row for part in (saved.values() if isinstance(saved, dict) else [saved]) for row in part})
    if rows != (asked := facts.tokens.trained_rows(adapter)):
        raise InputError(
            f"adapter.train_tokens: must be those of adapter.init_from, in their order. It has the token numbers "
            f"{rows}, and the spec's are {asked}. An export's spec.yaml lists them"
        )


def other_template(config: TrialConfig) -> str | None:
    """Return a notice if `adapter.init_from` was trained with another chat template.

    An export has its spec inside, and a trial's adapter has it beside it.
    """
    folder = config.adapter.init_from
    if not folder:
        return None
    for file in (Path(folder, "spec.yaml"), Path(folder).with_name("spec.yaml")):
        with suppress(InputError):
            then = load_spec(file).model
            now = config.model
            if (then.chat_template, then.template_options) != (now.chat_template, now.template_options):
                return (
                    f"adapter.init_from was trained with another model.chat_template or model.template_options, so "
                    f"it is now given text that it has not seen. {file} has its own"
                )
            break
    return None
