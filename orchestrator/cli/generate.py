"""`finesweep generate`."""

from typing import Annotated

import typer

from orchestrator.cli import options


def command(
    sweep: options.Sweep,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="It goes into the sweep's template.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Fill a template's column.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="PROMPT is the whole turn, with no template or system prompt.")
    ] = False,
    number: options.TrialNumber = None,
    as_json: options.Json = False,
    overrides: options.Overrides = None,
    device: options.Device = "auto",
    store: options.StoreDir = options.DEFAULT_STORE,
    tracking: options.TrackingUri = None,
) -> None:
    """Answer a prompt with the base model and with the best adapter."""
    from engine import protocol
    from orchestrator.export import winner
    from orchestrator.export.prompts import messages_for
    from orchestrator.report.progress import Progress
    from orchestrator.report.text import make_console, print_json, say, show_table
    from orchestrator.store.store import Store
    from orchestrator.sweep.stored import StoredSweep

    stored = StoredSweep(sweep, Store(store), tracking)
    with Progress(make_console(stderr=True)) as progress:
        choice = winner.choose(stored, number, overrides or (), progress)
        trial, config = choice.trial, choice.config
        messages = messages_for(config.data, prompt, field or (), raw, system_prompt=choice.system_prompt.text)
        with winner.opened(choice, device, near=None) as chosen:
            progress.status("Generating")
            job = protocol.Generate(config=config, adapter=str(chosen.adapter), messages=messages)
            answers = chosen.worker.ask(job, protocol.Generated)
    if as_json:
        return print_json(
            {"trial": trial.number, "messages": messages, "base": answers.base, "adapter": answers.adapter}
        )
    console = make_console()
    console.width = min(console.width, 120)
    say(console, f"Prompt: {messages[-1]['content']}\n")
    return show_table(console, ["base model", f"adapter (trial {trial.number})"], [[answers.base, answers.adapter]])
