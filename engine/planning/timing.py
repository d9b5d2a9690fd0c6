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
# A CPU does that work and the arithmetic in turn, and its small operations gain little from more cores.
_CPU_BLOCK_SECONDS = 0.0035
# A batch generates until its longest answer ends, which is about this many times the mean.
_LONGEST_ANSWER = 1.4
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
    baseline_answering: float = 0
    """The base model's answers, with and without examples in its prompt."""

    @property
    def trial(self) -> float:
        return self.training + self.evaluation * self.evaluations + self.answering


def predict_time(work: Workload, device: Device, plan: Plan, flops: float, shots: int = 0) -> Times:
    """`shots` is the number of examples in the few-shot baseline's prompt."""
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
        if device.backend == "cpu":
            return arithmetic + launched_passes * facts.layers * _CPU_BLOCK_SECONDS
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
    batches = -(-answers // generation_limit(plan).examples)

    def answering(tokens: float, prefix: float = 0) -> float:
        """Return the time for answers of this many tokens, after a further prefix that all prompts have."""
        steps = batches * min(config.generation.limit, _LONGEST_ANSWER * tokens)
        rows = answers * tokens + steps * _ROWS_A_READ[device.backend]
        read = answers * (own - answer) + prefix * (batches if plan.packed else answers)
        attention = (read + answers * tokens) * 2 * facts.layers * facts.query_width * prefix / per_token
        return seconds(read + rows + attention, rows, steps)

    # A model that has not been tuned tends to write on until it is cut off. Examples teach it when to stop.
    baselines = answering(config.generation.limit)
    if shots:
        baselines += answering(answer, prefix=shots * own)
    return Times(step * work.steps, evaluation, evaluations, answering(answer), baselines)
