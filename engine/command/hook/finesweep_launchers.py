"""Holds an `accelerate launch` that the program itself starts, as TRL and Axolotl do, to the trial's GPUs and port."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable  # noqa: UP035  (it runs on Python 3.8)


def _accelerate(module: Any) -> None:
    validate = module._validate_launch_command

    @functools.wraps(validate)
    def confined(args: Any) -> Any:
        """Set the trial's GPUs and port before validation, since the config file fills in only what is still unset."""
        args.gpu_ids = "all"
        args.main_process_port = int(os.environ["MASTER_PORT"])
        if args.num_processes is None:
            args.num_processes = os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
        return validate(args)

    module._validate_launch_command = confined


PATCHES: dict[str, Callable[[Any], None]] = {"accelerate.commands.launch": _accelerate}
