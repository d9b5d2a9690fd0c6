"""How often the sampler's later trials fail on a space that is about 40% infeasible. The outcomes are simulated."""

import math
import random
from pathlib import Path
from statistics import fmean

from benchmarks.materials import header, row
from benchmarks.simulation import simulate
from engine.config import TrialConfig
from orchestrator.spec.loading import read_spec
from orchestrator.store.records import Trial

_SPEC = """
model: {name: any/model}
data: {train: any.csv}
train: {steps: 500}
search: {pruner: none}
space:
  optimizer.lr: {low: 1e-5, high: 1e-1, log: true}
  optimizer.eps: {low: 1e-8, high: 1e-3, log: true}
  adapter.rank: {low: 4, high: 64, log: true}
  adapter.targets: [attention, all]
  data.cutoff_len: [256, 512, 1024, 2048]
"""


def _loss(config: TrialConfig, step: int) -> float:
    """A trial fails when it is long and large, or at a high learning rate. The best loss lies close to both."""
    lr = config.optimizer.lr
    rank = config.adapter.rank
    length = config.data.cutoff_len
    if lr > 1e-2 or length * rank > 36_000:
        return math.nan
    loss = 0.1 * math.log10(lr / 3e-3) ** 2 + 0.4 / rank + 20 / length + 0.03 * (config.adapter.targets != "all")
    luck = random.Random(f"{config.seed} {lr} {rank} {length} {config.optimizer.eps}").gauss(0, 0.005)
    return 1 + loss + luck


def sweep(sampler: str, seed: int, count: int = 40) -> list[Trial]:
    changes = {"seed": seed, "search.sampler": sampler, "search.trials": count}
    return simulate(read_spec(_SPEC, Path("steering.yaml"), changes), _loss)


def failed_share(trials: list[Trial]) -> float:
    return fmean(trial.state == "failed" for trial in trials)


def main() -> None:
    header("Sampler", "Failed, of 40 trials", "Of the last 20", "Range over ten seeds", "Best loss")
    for name in ("random", "tpe"):
        sweeps = [sweep(name, seed) for seed in range(10)]
        late = [failed_share(trials[20:]) for trials in sweeps]
        best = fmean(min(t.metrics.get("eval_loss", math.inf) for t in trials) for trials in sweeps)
        overall = fmean(map(failed_share, sweeps))
        row(name, f"{overall:.0%}", f"{fmean(late):.0%}", f"{min(late):.0%} to {max(late):.0%}", f"{best:.3f}")


if __name__ == "__main__":
    main()
