"""On mixed devices, a trial that one cannot run is offered to the others before it counts as failed."""

from collections.abc import Iterable
from dataclasses import dataclass

from engine.config import TrialConfig
from engine.facts import Device
from engine.failures.modes import OUT_OF_MEMORY, Failure
from engine.planning.plans import capacity
from orchestrator.store.records import Trial

# GPUs of one model report slightly different sizes.
_MORE_ROOM = 1.02


@dataclass(frozen=True)
class _Refusal:
    device: Device
    failure: Failure

    def rules_out(self, other: Device, config: TrialConfig) -> bool:
        if self.failure.mode == "unsupported":
            return (other.name, other.versions) == (self.device.name, self.device.versions)
        if self.failure.mode == "oom_host" and self.device.backend != "cpu":
            # A larger GPU may need no offloading.
            return other.host_memory <= _MORE_ROOM * self.device.host_memory and self._has_no_more_room(other, config)
        return self._has_no_more_room(other, config)

    def _has_no_more_room(self, other: Device, config: TrialConfig) -> bool:
        has_more_gpus = len(other.peers) > len(self.device.peers)
        return not has_more_gpus and capacity(config, other) <= _MORE_ROOM * capacity(config, self.device)


class Placement:
    """Remembers which devices could not run a trial. It is not stored, since a resumed sweep may have others."""

    def __init__(self) -> None:
        self._refusals: dict[int, list[_Refusal]] = {}

    def refused(self, trial: Trial, device: Device | None) -> bool:
        """Note the trial's failure, if it is of a kind that another device might not have."""
        if not (device and trial.failure and trial.failure.mode in (*OUT_OF_MEMORY, "unsupported")):
            return False
        self._refusals.setdefault(trial.number, []).append(_Refusal(device, trial.failure))
        return True

    def was_refused(self, trial: Trial) -> bool:
        return trial.number in self._refusals

    def suits(self, trial: Trial, device: Device | None) -> bool:
        """Return whether the device is worth a try. A worker that is still starting has none yet, and may be."""
        return not device or not any(r.rules_out(device, trial.config) for r in self._refusals.get(trial.number, ()))

    def final_failure(self, trial: Trial, devices: Iterable[Device | None]) -> Failure | None:
        """Return the trial's last failure, once none of these devices is worth a try."""
        refusals = self._refusals.get(trial.number)
        if refusals and not any(self.suits(trial, d) for d in devices):
            return refusals[-1].failure
        return None
