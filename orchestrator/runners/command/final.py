"""`final` for a command: the spec that runs one trial's values once more."""

from engine.errors import InputError
from orchestrator.runners.command.replay import own_spec, refuse_other_command
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.runners.interface import Finalizing
from orchestrator.spec.loading import load_spec
from orchestrator.spec.schema import SearchConfig, Spec
from orchestrator.spec.writing import as_text

_SECTIONS = ("command.", "args.", "limits.", "execution.", "seed")


def command_final(finalizing: Finalizing) -> Spec:
    trial = finalizing.trial
    given = finalizing.given
    spec = own_spec(finalizing.stored, trial)
    refuse_other_command(trial, CommandRunner(spec, finalizing.reporter), finalizing.stored)
    config = spec.trial(trial.params)
    untouched = load_spec({"command.run": "?"}).flat()
    settings = {
        key: value
        for key, value in config.in_effect().items()
        if key.startswith("args.") or (value != untouched.get(key) and (spec.names_model or key.startswith(_SECTIONS)))
    }
    for key in given:
        if key.startswith("data.") and not spec.names_model:
            raise InputError(f"--set {key}: your program reads its own data, so use its own name, as in args.dataset")
    final = load_spec(settings | {"name": finalizing.name}, finalizing.tracking | given)

    changes = ", ".join(f"{key}={as_text(value)}" for key, value in given.items() if key.startswith("args."))
    text = f"Running the command of trial {trial.number} to its end, as the sweep {final.name}"
    finalizing.reporter.say(text)
    if not changes:
        finalizing.reporter.notify(
            "It trains as that trial did. --set args.NAME=VALUE gives it more steps, other data or nothing held out"
        )
    search = SearchConfig(objective=spec.search.objectives, modules=spec.search.modules)
    return final.model_copy(update={"search": search, "judge": spec.judge, "folder": spec.folder})
