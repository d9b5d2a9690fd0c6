"""Getting a model's files from the Hugging Face Hub, and saying why they did not come."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name

from engine.config import ModelConfig

_POLL_SECONDS = 1


def find_file(model: ModelConfig, name: str) -> Path | None:
    """Return the file, or None if the model has none. Raise `LocalEntryNotFoundError` if the Hub could not be asked."""
    if Path(model.name).is_dir():
        path = Path(model.name, name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model.name, name, revision=model.revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError:
        if try_to_load_from_cache(model.name, name, revision=model.revision) is _CACHED_NO_EXIST:
            return None  # the Hub has said so before
        raise


def find_optional_file(model: ModelConfig, name: str) -> Path | None:
    """Return the file, or None if the model has none. Offline, a file that is not in the cache counts as absent."""
    try:
        return find_file(model, name)
    except LocalEntryNotFoundError:
        return None


def _why_unreachable(cause: BaseException | None) -> str:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status == 429:
        return "the Hub is limiting this machine's requests (HTTP 429). Wait a few minutes, or log in: `hf auth login`"
    if status:
        return f"the Hub answered with HTTP {status}. Try again later"
    if cause is None or isinstance(cause, OfflineModeIsEnabled):
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        return f"{variable} is set. Unset it"
    return f"the Hub cannot be reached ({type(cause).__name__}). Check the network or the proxy"


def why_not_downloaded(model: ModelConfig, error: BaseException) -> str:
    if isinstance(error, GatedRepoError):
        return "it is gated. Accept its licence on the Hub, and log in with `hf auth login`"
    if isinstance(error, RevisionNotFoundError):
        return f"the Hub has no revision {model.revision} of it"
    if isinstance(error, RepositoryNotFoundError):
        return "it is not a folder, and the Hub has no such model. If it is private, log in with `hf auth login`"
    if isinstance(error, LocalEntryNotFoundError):
        return (
            f"it is not a folder, it is not in this machine's cache, and {_why_unreachable(error.__cause__)}. "
            f"Or run `hf download {model.name} --local-dir FOLDER` on another machine, copy the folder here, "
            "and set model.name to it"
        )
    detail = str(error).strip().partition("\n")[0][:300]
    return f"it is not a folder, and the Hub did not give it ({detail})"


def _cached_bytes(name: str) -> int:
    if Path(name).is_dir():
        return 0
    size = 0
    for file in Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model")).glob("blobs/*"):
        with suppress(OSError):  # a finished download is renamed
            size += file.stat().st_blocks * 512
    return size


@contextmanager
def reporting_download(name: str, report: Callable[[int], None]) -> Iterator[None]:
    """Report how far the model's cache has grown, whenever it does. `transformers` has no callback for that."""
    done = threading.Event()
    before = _cached_bytes(name)

    def poll() -> None:
        reported = before
        while not done.wait(_POLL_SECONDS):
            size = _cached_bytes(name)
            if size > reported:
                reported = size
                report(size - before)

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        done.set()
        poller.join()
