"""What a config is for: which kind of training, if it trains at all."""

from orchestrator.init.llamafactory import keys
from orchestrator.init.llamafactory.arguments import Arguments

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_TRAINING_KEYS = ("stage", "learning_rate", "num_train_epochs", "max_steps", "output_dir", "lora_target", "lora_rank")
_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
# Those that finesweep has only at their defaults.
_DEFAULTS = {"pref_ftx": 0, "pref_bco_weight": 0, "dpo_label_smoothing": 0, "simpo_gamma": 0.5}
_DEFAULTS |= {"kto_chosen_weight": 1, "kto_rejected_weight": 1}


def other_purpose(arguments: Arguments, has_data: bool) -> str | None:
    """Return a key of `keys.NOT_TRAINING`, or None for a training config. `has_data` if the user names the data."""
    trains = arguments.get("do_train", _FLAG)
    if trains:
        return None
    data = any(map(arguments.given, ("dataset", "train_file")))
    scores = any(arguments.get(name, _FLAG) for name in ("do_eval", "do_predict"))
    if arguments.given("export_dir") and not data:
        return "export"
    if arguments.given("task") or (scores and (trains is False or not arguments.given("learning_rate"))):
        return "eval"
    if data or any(map(arguments.given, _TRAINING_KEYS)):
        return None
    if arguments.given("infer_backend") or (arguments.given("template") and not has_data):
        return "chat"
    return None


def stage_of(arguments: Arguments) -> str:
    """Return `pt`, `sft`, `dpo` or `kto`, with the loss and its beta set."""
    stage = str(arguments.get("stage", _TEXT, keys.PROGRAM_STAGES.get(arguments.program, "sft"))).lower()
    arguments.mapped["stage"] = "data.train"
    if stage in ("dpo", "orpo", "kto"):
        _preference(arguments, stage)
    elif stage not in ("sft", "pt"):
        named = f"{stage} ({keys.OTHER_STAGES[stage]})" if stage in keys.OTHER_STAGES else stage
        arguments.refuse("stage", f"finesweep does not train the stage {named}; it trains sft, pt, dpo and kto")
    return "dpo" if stage == "orpo" else stage


def _preference(arguments: Arguments, stage: str) -> None:
    arguments.set("train.loss", stage, "stage")
    if stage != "dpo":
        arguments.drop("pref_loss", "it is for the stage dpo")
    elif (loss := arguments.get("pref_loss", _TEXT, "sigmoid")) in _LOSSES:
        arguments.set("train.loss", _LOSSES[loss], "pref_loss")
    else:
        arguments.refuse("pref_loss", f"finesweep does not have the loss {loss}; it has {', '.join(_LOSSES)}")
    arguments.set("train.beta", 0.1)
    arguments.copy("pref_beta", "train.beta")
    for name, default in _DEFAULTS.items():
        same = arguments.get(name, {"type": "number"}, default) == default
        arguments.drop(name, "finesweep has the same value" if same else f"it is {default} here; results will differ")
    for name in ("ref_model", "ref_model_adapters", "ref_model_quantization_bit"):
        arguments.drop(name, "the reference is the model that training starts from; results will differ")
    if arguments.given("adapter_name_or_path") and arguments.settings["train.loss"] in ("dpo", "kto"):
        arguments.notes.append("With adapter.init_from, the reference here is that adapter, and not the bare model.")
