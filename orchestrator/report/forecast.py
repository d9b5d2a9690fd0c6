"""`plan`'s findings, for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console

from engine.protocol import Plan
from engine.units import GIB, format_bytes, format_seconds
from orchestrator.report.terminal import say, show_table
from orchestrator.spec.writing import describe_params, dump_yaml

_PARTS = {
    "peak": "peak_memory",
    "weights": "weights",
    "adapter+optimizer": "adapter_and_optimizer",
    "activations": "activations",
    "loss": "loss",
    "runtime": "runtime",
}
_EXAMPLE_CHARACTERS = 600


def _shortened(text: str) -> str:
    half = _EXAMPLE_CHARACTERS // 2
    if len(text) <= _EXAMPLE_CHARACTERS:
        return text
    return f"{text[:half]} … {text[-half:]}"


def _show_data(console: Console, data: dict[str, Any], notices: Iterable[str]) -> None:
    say(console, "Data", "bold")
    say(console, f"{data['train_examples']:,} training records, {data['eval_examples']:,} held out")
    for notice in notices:
        say(console, notice)
    for name, found in (data["by_model"] or {"": data}).items():
        lengths = ", ".join(f"{at} {length:,}" for at, length in found["lengths"].items())
        model = f"{name}: " if name else ""
        say(console, f"{model}Tokens before any cut: {lengths}")
        shares = (f"{cut['cut_share']:.1%} at {cut['cutoff_len']}" for cut in found["cutoffs"])
        say(console, f"Share cut: {', '.join(shares)}")
    say(console, "\nThe first example, with its trained tokens between ⟦ and ⟧:", "bold")
    say(
        console,
        "".join(("⟦{}⟧" if run["trained"] else "{}").format(_shortened(run["text"])) for run in data["example"]),
    )


def _show_adapters(console: Console, estimates: list[dict[str, Any]]) -> None:
    say(console, "\nWhat is trained", "bold")
    alike: dict[str, list[str]] = {}
    for number, found in enumerate(estimates, 1):
        parts = {
            "adapted": [f"{layer['layer']} ×{layer['count']}" for layer in found["adapted"]],
            "not adapted": found["not_adapted"] if found["adapted"] else [],
            "tokens": found["train_tokens"],
        }
        lines = "\n".join(f"  {label}: {', '.join(names)}" for label, names in parts.items() if names) or "  a prefix"
        corner = f" in configuration {number}" if len(estimates) > 1 else ""
        alike.setdefault(lines, []).append(f"{found['trained_parameters']:,} parameters{corner}")
    for lines, counts in alike.items():
        say(console, f"{'; '.join(counts)}\n{lines}")


def _show_memory(console: Console, device: dict[str, Any], estimates: list[dict[str, Any]]) -> None:
    say(console, f"\nPredicted memory in GiB on {device['name']}, with {device['memory_gib']:.1f} to use", "bold")
    rows = [
        [
            str(number),
            "yes" if found["fits"] else "no",
            *(f"{found[f'{key}_gib']:.2f}" for key in _PARTS.values()),
            f"{found['longest_sequence']:,}",
        ]
        for number, found in enumerate(estimates, 1)
    ]
    show_table(console, ["configuration", "fits", *_PARTS, "longest sequence"], rows)
    for number, found in enumerate(estimates, 1):
        extras = {"more for the graphs": found["graphs_gib"], "of host RAM": found["host_memory_gib"]}
        needs = "".join(f"; {format_bytes(size * GIB)} {what}" for what, size in extras.items() if size)
        say(console, f"{number}: {describe_params(found['params']) or 'every trial'} [{Plan(**found['plan'])}{needs}]")
        passes = f"{found['passes_a_step']:.3g} × {found['tokens_a_pass']:,.0f} tokens"
        say(
            console, f"   A step runs {passes} on average; a trial takes about {format_seconds(found['trial_seconds'])}"
        )
        if len(found["peak_memory_gib_by_device"]) > 1:
            peaks = ", ".join(f"{peak:.2f}" for peak in found["peak_memory_gib_by_device"])
            say(console, f"   Each GPU's peak: {peaks} GiB. The table shows the fullest")
        if found["remedy"]:
            say(console, f"   Does not fit. {found['remedy']}", "red")


def _show_space(console: Console, space: dict[str, Any]) -> None:
    size = "a continuous space" if space["size"] is None else f"{space['size']:,} points"
    say(console, "Search", "bold")
    if space["stops_by_itself"]:
        say(console, f"About {space['trials']} trials, until the search stops by itself, over {size}:")
    else:
        say(console, f"{space['trials']} trials over {size}:" if space["keys"] else "One trial")
    for key, values in space["read"].items():
        say(console, f"  {key}: {dump_yaml(values, flow=True).strip()}")


def show_command_plan(console: Console, plan: dict[str, Any]) -> None:
    _show_space(console, plan["space"])
    say(console, f"\nThe first trial runs this in {plan['folder']}:", "bold")
    say(console, plan["command_line"])
    if plan["env"]:
        say(console, f"It also sets {', '.join(plan['env'])}")
    if plan["config"]:
        say(console, "\nIts copy of the config:", "bold")
        say(console, plan["config"].rstrip())
    say(console, "\nA command's memory and time cannot be predicted. `run` measures them.")
    for warning in plan["warnings"]:
        say(console, f"Warning: {warning}", "yellow")


def show_forecast(console: Console, forecast: dict[str, Any], notices: Iterable[str]) -> None:
    _show_data(console, forecast["data"], notices)
    say(console)
    _show_space(console, forecast["space"])
    tokens = forecast["tokens"]
    say(console, f"About {tokens['train']:,} tokens to train and {tokens['eval']:,} to evaluate, before any pruning")
    time = forecast["time"]
    trial, sweep = (format_seconds(time[f"{whole}_seconds"]) for whole in ("trial", "sweep"))
    if time["assumed_flops"]:
        where = f"a GPU that does {time['assumed_flops'] / 1e12:.0f} TFLOP/s"
    else:
        where = "this device"
    say(console, f"Roughly {trial} a whole trial and {sweep} in all on {where}, loading aside")
    say(console, f"Adapters will take at most {format_bytes(forecast['adapters_disk_gib'] * GIB)} of disk")
    for warning in forecast["warnings"]:
        say(console, f"Warning: {warning}", "yellow")
    _show_adapters(console, forecast["estimates"])
    _show_memory(console, forecast["device"], forecast["estimates"])
