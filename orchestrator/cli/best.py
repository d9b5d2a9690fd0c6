"""`finesweep best`."""

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    as_json: options.Json = False,
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Say which trial won, how sure that is, and what to do next."""
    from orchestrator.report.ranking import show_winner
    from orchestrator.report.text import describe_params, make_console, print_json, say
    from orchestrator.report.verdict import show_verdict
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep
    from orchestrator.verdict.reaching import verdict_of

    stored, console = StoredSweep(sweep, Store(store), tracking), make_console()
    verdict = verdict_of(stored)
    if as_json:
        return print_json(verdict.public())
    show_winner(console, stored.trials, stored.objectives)
    if verdict.winner.params:
        say(console, f"  {describe_params(verdict.winner.params)}")
    return show_verdict(console, verdict)
