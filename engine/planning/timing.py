"""Predicting a trial's time from its arithmetic, and from how fast the device multiplies matrices."""

from dataclasses import dataclass

from engine.facts import Device
from engine.planning.predict import adapter_parameters
from engine.planning.sizes import generation_limit
from engine.planning.workload import Workload
from engine.protocol import Plan

# The share of a micro-batch's time that the large matrix multiplications take.
_EFFICIENCY = {"cpu": 0.65, "cuda": 0.5, "mps": 0.5}
# What Python takes to launch one block's kernels in a forward pass. A small pass on a GPU waits for nothing else.
_LAUNCH_SECONDS = 0.002
# Making a token reads every weight, which takes as long as multiplying by this many rows would.
_ROWS_A_READ = {"cpu": 12, "cuda": 150, "mps": 50}
# The forward pass, and what the backward pass adds where the base's own weights need no gradient.
_TRAINING = {"none": 2, "recompute": 3, "offload": 4}


@dataclass(frozen=True)
class Times:
    """A trial's predicted times, in seconds."""

    training: float
    evaluation: float
    """The time of a single evaluation."""
    evaluations: int
    answering: float

    @property
    def trial(self) -> float:
        return self.training + self.evaluation * self.evaluations + self.answering


def predict_time(work: Workload, device: Device, plan: Plan, flops: float) -> Times:
    config = work.config
    facts = work.facts
    # An MoE model's `mlp_width` counts the experts that one token goes through.
    weights = sum(layer.parameters for layer in facts.linears if not facts.mixture or layer.group == "attention")
    weights += facts.mixture * facts.layers * 3 * facts.hidden * facts.mlp_width + adapter_parameters(config, facts)
    length = work.step_tokens / config.train.batch_size
    per_token = 2 * (weights + facts.layers * facts.query_width * length)
    per_label = 2 * facts.vocabulary * facts.hidden

    def seconds(tokens: float, labelled: float, launched_passes: float) -> float:
        arithmetic = (tokens * per_token + labelled * per_label) / (flops * _EFFICIENCY[device.backend])
        return max(arithmetic, launched_passes * facts.layers * _LAUNCH_SECONDS)

    passes = work.passes(plan)
    repeats = _TRAINING[plan.checkpointing] + (config.train.loss == "kto")
    launched = passes.a_step * (repeats + 1) if plan.compile == "none" else 0
    step = seconds(passes.a_step * passes.tokens * repeats, 2 * work.step_tokens * work.train.trained_share, launched)
    if not work.held_out:
        return Times(step * work.steps, 0, 0, 0)
    evaluations = len(config.train.eval_steps(work.steps))
    scored = work.eval_tokens / evaluations
    held_out = work.held_out
    own = scored / held_out.total - held_out.common * plan.shared
    evaluation = seconds(own * held_out.total, scored * held_out.trained_share, 1)
    answers = min(config.generation.examples or 0, held_out.total)
    answer = min(config.generation.limit, scored / held_out.total * held_out.trained_share)
    steps = -(-answers // generation_limit(plan).examples) * answer
    rows = answers * answer + steps * _ROWS_A_READ[device.backend]
    return Times(step * work.steps, evaluation, evaluations, seconds(answers * (own - answer) + rows, rows, steps))
