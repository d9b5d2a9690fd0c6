"""`plan` for a command: what the first trial would run."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from engine.command.program import search_path
from engine.command.rendering import launch_of
from orchestrator.base.reporter import Reporter
from orchestrator.runners.command.comparability import check_space
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.search.policy import Search
from orchestrator.search.warm_start import read_prior_sweeps
from orchestrator.spec.dimensions import written
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import without_secrets
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles


def plan_command(spec: Spec, store: Store, reporter: Reporter) -> dict[str, Any]:
    runner = CommandRunner(spec, reporter)
    proposal = Search(spec, runner.usual_learning_rate, read_prior_sweeps(spec, store)).propose([], {})
    params = proposal.params if proposal else {}
    trial = runner.new_trial(0, params, runner.configure(params))
    launch = launch_of(runner.live_config(trial), TrialFiles(store.trial(spec.name, 0)).program_files, port="PORT")

    def masked(text: str) -> str:
        return without_secrets(text, known=runner.secrets)

    folder = Path(spec.command.folder or "")
    program = launch.words[0]
    warnings = check_space(spec)
    if not shutil.which(folder / program if "/" in program else program, path=search_path(launch, str(folder))):
        warnings.append(f"{program} is not found on this machine")
    return {
        "name": spec.name,
        "space": {
            "keys": list(spec.space.keys),
            "size": spec.space.size,
            "trials": spec.expected_trials,
            "stops_by_itself": spec.stops_by_itself,
            "read": {key: written(spec.space.cases(key)) for key in spec.space.keys},
        },
        "params": params,
        "command": [masked(word) for word in launch.words],
        "command_line": shlex.join(map(masked, launch.words)),
        "folder": str(folder),
        "env": list(launch.env),
        "config": launch.config_text and masked(launch.config_text),
        "warnings": warnings,
    }
