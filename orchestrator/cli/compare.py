"""`finesweep compare`."""

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    as_json: options.Json = False,
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Lay a sweep's trials and their replays against the hardware that they ran on."""
    from orchestrator.report import comparison
    from orchestrator.report.text import make_console, print_json, say, show_table
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    stored, console = StoredSweep(sweep, Store(store), tracking), make_console()
    compared = comparison.configurations(stored.runs)
    if missing := stored.not_in_mlflow():
        say(make_console(stderr=True), f"Note: {missing}", "yellow")
    if as_json:
        return print_json([one.public(comparison.loss_metric(stored.objectives)) for one in compared])
    if not compared:
        return say(console, f"MLflow has no run of {stored.name}.")
    show_table(console, *comparison.table(compared, stored.objectives))
    remarks = comparison.remarks(compared)
    if len({label for one in compared for label in one.hardware}) == 1:
        remarks.append("All of these ran on one kind of hardware. `finesweep replay` on another machine adds to them.")
    if remarks:
        say(console, "\n" + "\n".join(remarks))
