"""What each command prints on a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from engine.errors import FinesweepError
from engine.units import counted, format_bytes
from orchestrator.metrics.table import format_score
from orchestrator.report.baselines import baseline_table, data_curve_table, model_table
from orchestrator.report.evaluation import show_exchanges, show_final_evaluation
from orchestrator.report.ranking import front_numbers, seed_table, show_failures, show_ranking, show_winner
from orchestrator.report.terminal import say, show_table
from orchestrator.results import comparison
from orchestrator.results.baselines import baselines_of
from orchestrator.results.commands import Advice, command_line
from orchestrator.results.data_curve import DataCurve
from orchestrator.results.ranking import ranked
from orchestrator.results.stored import StoredSweep
from orchestrator.results.verdict import Verdict, among_replays
from orchestrator.spec.writing import describe_params
from orchestrator.store.eval_results import sample_answers
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial
from orchestrator.store.status import SweepStatus


def _winner_if_any(stored: StoredSweep) -> Trial | None:
    return stored.winner() if ranked(stored.trials, stored.objectives) else None


def _show_unfinished(console: Console, status: SweepStatus | None) -> None:
    notice = status.notice() if status else None
    if notice:
        say(console, notice, "bold yellow")


def show_trials(console: Console, stored: StoredSweep) -> None:
    _show_unfinished(console, stored.status)
    winner = _winner_if_any(stored)
    show_ranking(console, stored.trials, stored.objectives, winner)
    if winner and stored.objectives[0].name in winner.metrics:
        say(console)
        show_winner(console, stored.trials, stored.objectives, winner, baselines_of(stored, winner))
    show_failures(console, stored.trials)
    if not winner:
        return
    try:
        show_final_evaluation(console, stored.eval_results(winner))
    except FinesweepError as error:  # a server's files may be out of reach when its runs are not
        say(console, f"The winner's artifacts could not be read. {error}", "yellow")


def show_end_of_run(console: Console, stored: StoredSweep, verdict: Verdict | None, store: Path) -> None:
    """Show the ranking, sample answers and the verdict. `store` is as the user wrote it, for commands to paste."""
    say(console)
    show_trials(console, stored)
    winner = _winner_if_any(stored)
    files = stored.files(winner) if winner else None
    if winner and files:
        samples = sample_answers(files)
        has_base = all(sample.base is not None for sample in samples)
        fields = ("reference", "base", "answer") if has_base else ("reference", "answer")
        show_exchanges(console, f"Sample answers of trial {winner.number}:", samples, fields)
    if verdict:
        show_verdict(console, verdict)
    if not winner:
        return
    say(console)
    if not (verdict and verdict.advice) and stored.with_adapter(winner):
        say(console, f"Export the adapter: {command_line('export', stored.name, store, '--out', 'adapter')}")
    say(console, f"Write a report: {command_line('report', stored.name, store, '--out', 'report.html')}")


def show_sweeps(console: Console, sweeps: Sequence[dict[str, Any]]) -> None:
    if not sweeps:
        say(console, "There are no sweeps yet. Start one with `finesweep run SPEC`.")
        return
    counts = ["trials", "complete", "pruned", "failed"]
    rows = []
    for sweep in sweeps:
        size = format_bytes(sweep["bytes"]) if sweep["bytes"] else ""
        name = sweep["objective"]
        best = "" if sweep["best"] is None else f"{name} {format_score(name, sweep['best'])}"
        rows.append([sweep["name"], sweep["status"] or "", best, *(str(sweep[key]) for key in counts), size])
    show_table(console, ["sweep", "status", "best", *counts, "on disk"], rows)


def show_best(console: Console, stored: StoredSweep, verdict: Verdict) -> None:
    show_winner(console, stored.trials, stored.objectives, verdict.winner, verdict.baselines)
    if verdict.winner.params:
        say(console, f"  {describe_params(verdict.winner.params)}")
    show_verdict(console, verdict)
    if verdict.retraining:
        _show_advice(console, verdict.retraining, "\n")


def _show_lines(console: Console, lines: Sequence[str]) -> None:
    if lines:
        say(console, "\n" + "\n".join(lines))


def show_comparison(console: Console, stored: StoredSweep, compared: Sequence[comparison.Configuration]) -> None:
    if not compared:
        say(console, f"MLflow has no run of {stored.name}.")
        return
    show_table(console, *comparison.table(compared, stored.objectives))
    notices = comparison.notices(compared)
    if len({label for one in compared for label in one.hardware}) == 1:
        notices.append("All of these ran on one kind of hardware. `finesweep replay` on another machine adds to them.")
    _show_lines(console, notices)


def show_replays(console: Console, stored: StoredSweep, originals: Sequence[Trial], replays: Sequence[Trial]) -> None:
    compared = comparison.configurations((stored.id, trial) for trial in (*originals, *replays))
    show_table(console, *comparison.table(compared, stored.objectives))
    _show_lines(console, comparison.notices(compared))


def show_seeded_replays(
    console: Console, stored: StoredSweep, originals: Sequence[Trial], replays: Sequence[Trial], verdict: Verdict | None
) -> None:
    """End with the sweep's verdict if these replays bear on it, and else with what they say among themselves."""
    show_table(console, *seed_table(replays, stored.objectives))
    changed = {key for replay in replays for key in replay.replay or ()}
    only_seeds_differ = all(key == "seed" or may_change(key) for key in changed)
    if verdict and only_seeds_differ and verdict.winner.params in (trial.params for trial in originals):
        show_verdict(console, verdict)
    else:
        _show_lines(console, among_replays(replays, stored.objectives[0]))


def show_pareto_choice(console: Console, stored: StoredSweep) -> None:
    front = front_numbers(stored.trials, stored.objectives)
    if front:
        winner = stored.winner()
        shown = [trial for trial in stored.trials if trial.number in front or trial.number == winner.number]
        say(console, f"Taking the best on {stored.objectives[0].name}. --trial picks another from the Pareto front:")
        show_ranking(console, shown, stored.objectives, winner)
        say(console)
        show_winner(console, shown, stored.objectives, winner, baselines_of(stored, winner))


def show_generation(console: Console, answers: dict[str, Any]) -> None:
    console.width = min(console.width, 120)
    say(console, f"Prompt: {answers['messages'][-1]['content']}\n")
    show_table(console, ["base model", f"adapter (trial {answers['trial']})"], [[answers["base"], answers["adapter"]]])


def show_predictions(console: Console, out: str | Path, done: dict[str, Any]) -> None:
    text = f"{out} has all {counted(done['rows'], 'row')}, answered by trial {done['trial']}."
    if done["kept"]:
        text += f" An earlier run wrote {done['kept']:,} of them."
    if done["failed"]:
        text += f" This run could not answer {done['failed']:,}, named above."
    say(console, text, "yellow" if done["failed"] else "green")


def _show_advice(console: Console, advice: Advice, lead_in: str, style: str = "") -> None:
    say(console, f"{lead_in}{advice.text}", style)
    if advice.command:
        say(console, f"    {advice.command}", "cyan")


def show_data_curve(console: Console, curve: DataCurve) -> None:
    show_table(console, *data_curve_table(curve))
    _show_lines(console, [curve.sentence()])


def show_verdict(console: Console, verdict: Verdict) -> None:
    for table in (baseline_table(verdict.baselines, verdict.winner.number), model_table(verdict.models)):
        if table:
            say(console)
            show_table(console, *table)
    say(console)
    _show_unfinished(console, verdict.status)
    for warning in verdict.warnings:
        say(console, f"Warning: {warning}", "bold red")
    say(console, f"Verdict: {verdict.headline}.", "bold green" if verdict.is_good_news else "bold yellow")
    for reason in (*verdict.findings(), *verdict.reasons()):
        say(console, f"  {reason}")
    if verdict.advice:
        _show_advice(console, verdict.advice[0], "\nNext step: ", "bold")
    if verdict.advice[1:]:
        say(console, "\nOther options:")
    for advice in verdict.advice[1:]:
        _show_advice(console, advice, "- ")
