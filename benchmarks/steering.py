"""How often the sampler's later trials fail on a space that is about 40% infeasible. The outcomes are simulated."""

import math
import random
from pathlib import Path
from statistics import fmean

from benchmarks.materials import header, row
from engine.failures.modes import Failure, Mode
from orchestrator.search.sampling import Sampler
from orchestrator.spec.learning_rate import known_learning_rate
from orchestrator.spec.loading import read_spec
from orchestrator.store.records import Trial

_SPEC = """
model: {name: any/model}
data: {train: any.csv}
space:
  optimizer.lr: {low: 1e-5, high: 1e-1, log: true}
  optimizer.eps: {low: 1e-8, high: 1e-3, log: true}
  adapter.rank: {low: 4, high: 64, log: true}
  adapter.targets: [attention, all]
  data.cutoff_len: [256, 512, 1024, 2048]
"""


def _end(trial: Trial, chance: random.Random) -> None:
    """Return out of memory when long and large, NaN at a high rate. The best loss lies close to both."""
    config = trial.config
    lr = config.optimizer.lr
    rank = config.adapter.rank
    length = config.data.cutoff_len
    if lr > 1e-2 or length * rank > 36_000:
        mode: Mode = "nonfinite" if lr > 1e-2 else "oom_device"
        trial.state = "failed"
        trial.failure = Failure(mode=mode, phase="train", step=1, evidence="", remedy="")
    else:
        loss = 0.1 * math.log10(lr / 3e-3) ** 2 + 0.4 / rank + 20 / length + 0.03 * (config.adapter.targets != "all")
        trial.state = "complete"
        trial.metrics = {"eval_loss": 1 + loss + chance.gauss(0, 0.005)}


def simulate(sampler_name: str, seed: int, count: int = 40) -> list[Trial]:
    spec = read_spec(
        _SPEC, Path("steering.yaml"), {"seed": seed, "search.sampler": sampler_name, "search.trials": count}
    )
    sampler = Sampler(spec, lambda params: known_learning_rate(spec.trial(params), 2000, 500))
    chance = random.Random(seed)
    trials: list[Trial] = []
    while len(trials) < count and (proposal := sampler.propose(trials, {})):
        config = spec.trial(proposal.params)
        trial = Trial(
            number=len(trials),
            params=proposal.params,
            draw=proposal.draw,
            config=config,
            config_digest="",
            data_digest="",
        )
        _end(trial, chance)
        trials.append(trial)
    return trials


def failed_share(trials: list[Trial]) -> float:
    return fmean(trial.state == "failed" for trial in trials)


def main() -> None:
    header("Sampler", "Failed, of 40 trials", "Of the last 20", "Range over ten seeds", "Best loss")
    for name in ("random", "tpe"):
        sweeps = [simulate(name, seed) for seed in range(10)]
        late = [failed_share(trials[20:]) for trials in sweeps]
        best = fmean(min(t.metrics.get("eval_loss", math.inf) for t in trials) for trials in sweeps)
        overall = fmean(map(failed_share, sweeps))
        row(name, f"{overall:.0%}", f"{fmean(late):.0%}", f"{min(late):.0%} to {max(late):.0%}", f"{best:.3f}")


if __name__ == "__main__":
    main()
