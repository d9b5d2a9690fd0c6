"""Which words of a command, values of its `args` and names of its metrics are known to be safe for a tracking server.

Any other text may be a token or a piece of the user's data, whatever it is called.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from engine.command.rendering import PLACEHOLDER, words_of
from engine.config import CommandConfig, TrialConfig
from orchestrator.spec.secrets import MASK, NUMBER, is_secret, masked_settings

WITHHELD = "<withheld>"
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)
_FLAG = re.compile(rf"--|-[A-Za-z]|--{_NAME.pattern}", re.ASCII)
_OVERRIDE = re.compile(r"[+~]{0,2}[a-z_][a-z\d_.]{0,63}")
"""The left side of `key=value`, as Hydra and torchtune take it."""
_PROGRAM = re.compile(r"([\w./-]*/)?(python[\d.]*|[\w.-]+\.(py|sh))", re.ASCII)
_VOCABULARY = re.compile(
    r"(?i)true|false|none|null|yes|no|auto|all|best|steps|epoch|cpu|cuda|bf16|fp16|fp32|bfloat16|float16|float32|nf4|"
    r"linear|cosine|cosine_with_restarts|polynomial|constant|constant_with_warmup|inverse_sqrt|"
    r"sgd|adafactor|(paged_)?adamw?(_torch|_torch_fused|_8bit|_32bit|_bnb_8bit)?|"
    r"lora|qlora|dora|full|all-linear|(q|k|v|o|gate|up|down)_proj|sft|dpo|kto|orpo|grpo|eager|sdpa|flash_attention_2|"
    r"bash|sh|uv|run|train|launch|torchrun|torch\.distributed\.run|accelerate|deepspeed|trl|axolotl|swift|tune|"
    r"llamafactory-cli"
)
_LONG_INTEGER = re.compile(r"\d{6,}")
# The query of a signed URL is its password, under names that differ from one service to the next.
_QUERY = re.compile(rf"(://[^\s?]*\?)(?!{WITHHELD})(\S+)")
# What finesweep, transformers, TRL and their like build the names of metrics from.
_METRIC_WORD = re.compile(
    r"(base|constant|majority|unended|answers|json|rung|best|"
    r"train|training|eval|val|valid|validation|test|dev|predict|loss|losses|nll|ppl|perplexity|lr|"
    r"learning|rate|grad|norm|scale|epoch|epochs|step|steps|global|time|runtime|seconds?|elapsed|speed|iter|per|sec|s|"
    r"samples?|examples|tokens?|num|input|seen|total|trainable|flos|flops|gpu|peak|memory|gib|gb|active|allocated|"
    r"reserved|device|model|preparation|mean|std|min|max|avg|average|median|macro|micro|weighted|balanced|acc|"
    r"accuracy|accuracies|precision|recall|f|auc|roc|mcc|matthews|pearson|spearman|correlation|exact|match|em|bleu|"
    r"rouge(l|lsum)?|l|meteor|chrf|wer|cer|mse|rmse|mae|r|ndcg|mrr|map|top|pass|at|k|score|error|bits|byte|entropy|kl|"
    r"aux|sft|odds|log|rewards?|margins?|chosen|rejected|logps|logits|policy|value|advantages?|clip|clipped|ratio|"
    r"region|low|high|frac|zero|completions?|terminated|length|len|gen|format)?\d{0,3}"
)


def _may_be_a_code(text: str) -> bool:
    """Return whether this may be a PIN or an account number: a long integer that is not round or a power of two."""
    return bool(_LONG_INTEGER.fullmatch(text)) and not text.endswith("000") and int(text).bit_count() > 1


def _is_safe(text: str) -> bool:
    if NUMBER.fullmatch(text):
        return not _may_be_a_code(text)
    return text in ("", MASK) or any(pattern.fullmatch(text) for pattern in (PLACEHOLDER, _VOCABULARY))


def shared_value(value: Any) -> Any:
    """Return the value with every part withheld that is not a number, a switch, a placeholder or a common word."""
    if isinstance(value, list):
        return [shared_value(item) for item in value]
    if isinstance(value, dict):
        if all(_NAME.fullmatch(str(key)) for key in value):
            return {key: shared_value(item) for key, item in value.items()}
        return WITHHELD
    return value if _is_safe(str(value)) else WITHHELD


def _shared_words(words: list[str]) -> list[str]:
    shared = []
    has_program = False
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        is_program = not has_program and _PROGRAM.fullmatch(word)
        if is_program:
            has_program = word.endswith((".py", ".sh"))  # what follows a script is its own business
        if _FLAG.fullmatch(before) and is_secret(before) and word.startswith("-"):
            shared.append(WITHHELD)  # it looks like the next flag, but a password may begin with dashes too
        elif is_program or _is_safe(word) or _FLAG.fullmatch(word):
            shared.append(word)
        elif equals and _FLAG.fullmatch(name):
            shared.append(f"{name}={shared_value(value)}")
        elif value and _OVERRIDE.fullmatch(name) and _is_safe(value):
            shared.append(word)
        else:  # the left side of an `=` may itself be part of a token
            shared.append(WITHHELD)
    return shared


def shared_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trial's swept values. They are the sweep's result, so only secrets and URLs' queries are left out."""
    masked = masked_settings(params, swept=params)
    return {key: _without_queries(value) if key.startswith("args.") else value for key, value in masked.items()}


def _without_queries(value: Any) -> Any:
    """Replace each URL's query with a digest, so that two swept URLs still differ."""
    if isinstance(value, list):
        return [_without_queries(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_queries(item) for key, item in value.items()}
    if isinstance(value, str):
        return _QUERY.sub(lambda found: f"{found[1]}{WITHHELD}{_digest(found[2])[:6]}", value)
    return value


def shared_metrics(metrics: Mapping[str, float], objectives: Collection[str]) -> dict[str, float]:
    """Return a program's objectives, and its metrics with common names. Other names may come from its data."""
    asked = {prefix + name for name in objectives for prefix in ("", "base_", "rung_")}
    return {
        name: value
        for name, value in metrics.items()
        if name in asked or all(map(_METRIC_WORD.fullmatch, re.split(r"[-_/.@() ]", name.lower())))
    }


def shared_settings(settings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Return these dotted keys as a server gets them. `params` are the trial's swept values."""
    shared = masked_settings(settings, swept=params)  # an earlier release knew fewer secrets
    swept = shared_params(params)
    for key, value in shared.items():
        if key == "command.run" and value:
            words = words_of(CommandConfig(run=value))
            if _shared_words(words) != words:
                shared[key] = _shared_words(words)
        elif key.startswith("args.") and (key not in swept or value != swept[key]):
            shared[key] = shared_value(value)
    return shared


def withheld_digest(config: TrialConfig, params: Mapping[str, Any]) -> str | None:
    """Return one digest of all the withheld settings, against which a replay checks the user's spec."""
    recorded = masked_settings(config.flat(), swept=params)
    shared = shared_settings(recorded, params)
    withheld = {key: value for key, value in recorded.items() if value != shared[key]}
    if not withheld:
        return None
    return _digest(withheld)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
