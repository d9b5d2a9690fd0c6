"""Advice that follows from how sure the winner's lead is, and the order in which all advice is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from engine.data.groups import HELD_OUT_CAP
from engine.units import counted
from orchestrator.results.baselines import Baselines
from orchestrator.results.between_sweeps import Gain
from orchestrator.results.commands import Advice, Commands, Purpose
from orchestrator.results.ranking import is_no_worse, leaders
from orchestrator.results.significance import FEWEST_GROUPS, Standings
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.command import takes_seed
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

_SEEDS = 3
_MORE_SEEDS = 6
_RIVALS_REPLAYED = 3
_FEW_GROUPS = 30
_WIDE_MARGIN = 0.02
_LARGEST_SHARE = 0.3
_WITHOUT_A_GAIN = {
    "base": "Keep the base model, or check that the training and held-out data are alike.",
    "few_shot": "Put examples in the prompt instead, or train for longer or on more data.",
    "constant": "It has not learned to use its prompt: train for longer, or at another learning rate.",
    "start": "Keep that adapter, or check that the training and held-out data are alike.",
}


class _Saving(NamedTuple):
    """A cost, with the share of the winner's that a rival has to stay under, and the least that it has to save."""

    words: str
    cost: Callable[[Trial], float | None]
    share: float
    least: float


# Time and memory are noisy, and a worker's first trial also pays for warming up.
_SAVINGS = (
    _Saving("trains in less time", lambda trial: trial.metrics.get("train_seconds"), share=0.6, least=60),
    _Saving("takes less memory", lambda trial: trial.metrics.get("peak_memory_gib"), share=0.85, least=0.25),
    _Saving("has a lower LoRA rank", lambda trial: trial.value_of("lora_rank"), share=1, least=1),
)


def numbered(numbers: Sequence[int]) -> str:
    *first, last = numbers
    if first:
        return f"trials {', '.join(map(str, first))} and {last}"
    return f"trial {last}"


def most_pressing_first(advice: Sequence[Advice], gain: Gain | None) -> list[Advice]:
    order = list(get_args(Purpose))
    if gain and not gain.is_worthwhile:  # the last sweep that advice led to brought nothing
        order.append(order.pop(order.index("train_longer")))
    return sorted(advice, key=lambda piece: order.index(piece.purpose))


def against_baselines(advice: Sequence[Advice], baselines: Baselines) -> list[Advice]:
    """Return the advice with a first step that says so, if the winner is no better than a baseline."""
    first, *others = advice
    if baselines.falls_short and baselines.best:
        if baselines.best == "base" and first.purpose == "no_gain":
            return list(advice)
        warning = f"The winner does not beat {baselines.rival}, so do not ship it."
        if first.purpose in ("repair", "no_gain", "train_longer", "widen"):
            return [replace(first, text=f"{warning} {first.text}"), *others]
        return [Advice("no_gain", f"{warning} {_WITHOUT_A_GAIN[baselines.best]}"), *advice]
    if baselines.may_be_luck and first.purpose == "take":
        return [replace(first, text=f"Its gain over {baselines.rival} may be luck. {first.text}"), *others]
    return list(advice)


def settling(standings: Standings, stored: StoredSweep, commands: Commands, prompt_count: int) -> Iterator[Advice]:
    winner = standings.winner
    if not takes_seed(winner.config):
        return
    if any(lead.ignored_seeds for lead in standings.leads):
        yield Advice("optional", "To test the lead, have the program use the seed that it is given, and sweep again.")
        return
    seeds = max([_SEEDS, *(lead.seeds for lead in standings.leads)])
    if standings.standing == "tied":
        tied = [lead for lead in standings.leads if lead.standing == "tied"]
        if seeds < _MORE_SEEDS and all(lead.size > (lead.sample_margin or lead.noise) for lead in tied):
            trials = [winner, *(stored.trial(lead.rival) for lead in tied[:_RIVALS_REPLAYED])]
            yield Advice("optional", "More seeds may tell them apart:", commands.replay(trials, seeds=_MORE_SEEDS))
    elif standings.standing == "unconfirmed" and not 0 < prompt_count < FEWEST_GROUPS:
        rivals = [stored.trial(number) for number in standings.rivals("unconfirmed")[:_RIVALS_REPLAYED]]
        rivals = rivals or [one for one in leaders(stored.trials, stored.objectives) if one.params != winner.params][:1]
        if rivals:
            trials = [winner, *rivals]
            numbers = numbered([trial.number for trial in trials])
            text = f"The lead may be luck. To settle it, train {numbers} under {seeds} new seeds:"
            yield Advice("confirm", text, commands.replay(trials, seeds=seeds))
            return
        key = winner.key_of("learning_rate")
        if not key or not winner.learning_rate:
            return
        rates = [float(f"{winner.learning_rate * factor:.3g}") for factor in (1 / 3, 3)]
        swept = {} if commands.spec and commands.spec.space else {f"space.{key}": rates}
        command = commands.extend(swept | {"search.confirm": seeds}, len(rates))
        command = command or commands.replay([winner], {key: rates[1]})
        yield Advice("confirm", "Nothing else was trained to compare it with. Give it a rival:", command)


def cheapest_as_good(
    standings: Standings, candidates: Sequence[Trial], objectives: Sequence[Objective]
) -> tuple[Trial, str | None]:
    """Return the cheapest candidate that is shown to be as good as the winner, and what it saves. Else the winner."""
    winner = standings.winner
    as_good = standings.as_good(objectives[0].metric)
    alike = [trial for trial in candidates if trial.number in as_good and is_no_worse(trial, winner, objectives[1:])]
    # Costs compare only on one kind of hardware, and between whole trainings.
    alike = [trial for trial in alike if trial.state == "complete" and trial.hardware == winner.hardware]
    for saving in _SAVINGS:
        own = saving.cost(winner)
        known = [(cost, trial) for trial in alike if (cost := saving.cost(trial))]
        if own and known:
            cost, cheapest = min(known, key=lambda pair: pair[0])
            if cost < saving.share * own and own - cost >= saving.least:
                return cheapest, saving.words
    return winner, None


def choosing(standings: Standings, commands: Commands, cheapest: Trial, saving: str | None) -> Iterator[Advice]:
    """Yield the advice to export the winner. A cheaper trial is only ever an option, since there is one winner."""
    winner = standings.winner
    text = f"Trial {winner.number} has the best {standings.metric}"
    if standings.standing == "tied" and not saving:
        text += ", and none of its close rivals is shown to be as good and cheaper"
    yield commands.take("take", winner, f"{text}. Export it")
    if saving:
        text = f"Trial {cheapest.number} is shown to be about as good, and {saving}."
        yield commands.take("optional", cheapest, f"{text} To take it instead")


def has_too_few_examples(standings: Standings, prompt_count: int) -> bool:
    """Return whether it is the size of the held-out sample that leaves a lead in doubt."""
    if standings.leads and 0 < prompt_count < FEWEST_GROUPS:
        return True
    wide = _WIDE_MARGIN * abs(standings.winner.metrics[standings.metric])
    blurred = [lead.sample_margin for lead in standings.leads if lead.sample_margin and lead.size <= lead.sample_margin]
    return any(prompt_count < _FEW_GROUPS or margin > wide for margin in blurred)


def more_examples(standings: Standings, stored: StoredSweep, commands: Commands, prompt_count: int) -> Advice:
    sample = counted(prompt_count, "group" if standings.winner.config.data.group_by else "different prompt")
    text = f"There are too few held-out examples to tell: {sample}."
    if standings.metric == "retain_loss":
        return Advice("score_more", f"{text} Add examples to data.retain.")
    changes = _scoring_more(stored, standings.winner)
    command = commands.another("rescored", changes) if changes else None
    if command:
        return Advice("score_more", f"{text} Score more of them, in a new sweep:", command)
    return Advice("optional", f"{text} Add examples to data.eval.")


def _scoring_more(stored: StoredSweep, winner: Trial) -> dict[str, Any]:
    """Return the changes that lift whatever limits the scored examples now, or none if that is the data itself."""
    data = winner.config.data
    answered = winner.config.generation.examples or 0
    is_generated = stored.objectives[0].metric.is_generated
    if is_generated:
        rows = stored.row_scores(winner).held_out
        if rows and answered < len(rows.groups):
            return {"generation.examples": 4 * answered}
    changes: dict[str, Any] = {}
    if stored.held_out_is_capped:
        changes["data.max_eval_examples"] = 4 * (data.max_eval_examples or HELD_OUT_CAP)
    elif isinstance(data.eval, float) and data.eval < _LARGEST_SHARE:
        changes["data.eval"] = min(_LARGEST_SHARE, round(3 * data.eval, 4))
        if data.max_eval_examples:
            changes["data.max_eval_examples"] = 4 * data.max_eval_examples
    if changes and is_generated:
        changes["generation.examples"] = 4 * answered
    return changes
