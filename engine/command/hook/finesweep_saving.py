"""Keeps what the libraries save and upload in the trial's folder.

Their compiled code opens files without Python, so it is given the paths that `finesweep_files` would have used.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable  # noqa: UP035  (it runs on Python 3.8)

from finesweep_events import emit, orders
from finesweep_files import for_reading, for_writing, model_folder, report_reading

NO_UPLOADS = "Uploads to the Hub are turned off in trials, so that they do not overwrite your repository"
_CHANGES_THE_HUB = re.compile(
    r"(create|upload|preupload|delete|permanently_delete|update|move|duplicate|super_squash|merge|add|copy|batch|sync)_.*"
)

progress = {"step": 0}
"""The step of the Trainer that runs, or that ran last."""


def _map_argument(owner: Any, name: str, position: int, keyword: str, mapping: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def mapped(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position:
            arguments = (*arguments[:position], mapping(arguments[position]), *arguments[position + 1 :])
        elif keyword in options:
            options[keyword] = mapping(options[keyword])
        return original(*arguments, **options)

    setattr(owner, name, mapped)


def _read(path: Any) -> Any:
    report_reading(path)
    return for_reading(path)


def _weights(path: Any) -> Any:
    return for_writing(path, is_weights=True)


def _torch(module: Any) -> None:
    _map_argument(module, "save", 1, "f", _weights)
    _map_argument(module, "load", 0, "f", _read)


def _safetensors(module: Any) -> None:
    _map_argument(module, "serialize_file", 1, "filename", _weights)
    _map_argument(module, "safe_open", 0, "filename", _read)


def _arrow(module: Any) -> None:
    _map_argument(module, "memory_map", 0, "path", for_reading)


def report_model(folder: Any) -> None:
    emit("model", path=os.path.realpath(folder), step=progress["step"])


def _saving(class_name: str, is_model: bool = False) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        owner = getattr(module, class_name)
        original = owner.save_pretrained

        @functools.wraps(original)
        def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
            if options.pop("push_to_hub", False):
                emit("notice", text=NO_UPLOADS)
            folder = model_folder(save_directory)
            result = original(self, folder, *arguments, **options)
            if is_model:
                report_model(folder)
            return result

        owner.save_pretrained = save_pretrained

    return patch


class NotUploaded(str):
    """Stands in for a commit or a repository, whose address a script may print."""

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def result(self) -> str:
        return self


def _upload_nothing(self: Any, *arguments: Any, **options: Any) -> NotUploaded:
    emit("notice", text=NO_UPLOADS)
    return NotUploaded(options.get("repo_id") or next(iter(arguments), ""))


def _save_instead(self: Any, repo_id: str, *arguments: Any, **options: Any) -> NotUploaded:
    """Save under the repository's name. It may be the only copy, and the script may load it by that name."""
    self.save_pretrained(model_folder(os.path.join(orders()["folder"], repo_id)))
    return _upload_nothing(self, repo_id)


def _hub_api(module: Any) -> None:
    for name in list(vars(module.HfApi)):
        if _CHANGES_THE_HUB.fullmatch(name):
            setattr(module.HfApi, name, _upload_nothing)
            if hasattr(module, name):  # the module's function is a method that is already bound
                setattr(module, name, getattr(module.api, name))


def _hub_mixin(module: Any) -> None:
    _saving("ModelHubMixin", is_model=True)(module)
    module.ModelHubMixin.push_to_hub = _save_instead


def _transformers_hub(module: Any) -> None:
    mixin = module.PushToHubMixin
    mixin.push_to_hub = functools.update_wrapper(_save_instead, mixin.push_to_hub)  # classes copy its docstring
    find = module.cached_files

    @functools.wraps(find)
    def cached_files(*arguments: Any, **options: Any) -> Any:
        found = find(*arguments, **options)
        return found and [for_reading(path) for path in found]

    module.cached_files = cached_files


def _datasets(module: Any) -> None:
    for name in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        getattr(module, name).push_to_hub = _upload_nothing


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.serialization": _torch,
    "safetensors": _safetensors,
    "pyarrow": _arrow,
    "datasets": _datasets,
    "huggingface_hub.hf_api": _hub_api,
    "huggingface_hub.hub_mixin": _hub_mixin,
    "transformers.utils.hub": _transformers_hub,
    "transformers.modeling_utils": _saving("PreTrainedModel", is_model=True),
    "transformers.tokenization_utils_base": _saving("PreTrainedTokenizerBase"),
    "transformers.processing_utils": _saving("ProcessorMixin"),
    "peft.peft_model": _saving("PeftModel", is_model=True),
}
"""By module, what is done to it once it has been imported."""
