"""Equal configurations against the hardware that they ran on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.metrics.table import RESOURCES, format_score, header_of
from orchestrator.spec.objectives import Objective, loss_metric
from orchestrator.spec.writing import describe_params
from orchestrator.store.identity import losses_agree, may_change
from orchestrator.store.records import Trial


@dataclass
class Configuration:
    """The runs that learn the same thing from the same data, oldest first."""

    digest: str
    results: list[Trial] = field(default_factory=list)
    original: "Configuration | None" = None
    """What a replay with `--set` was made from."""

    @property
    def first(self) -> Trial:
        """The sweep's own trial, if there is one: a replay may have reached these settings before the search did."""
        return next((result for result in self.results if result.replay is None), self.results[0])

    @property
    def changes(self) -> dict[str, Any]:
        return {key: value for key, value in (self.first.replay or {}).items() if not may_change(key)}

    @property
    def params(self) -> dict[str, Any]:
        return self.first.params | self.changes

    @property
    def name(self) -> str:
        return f"trial {self.first.number}{f' with {describe_params(self.changes)}' if self.changes else ''}"

    @property
    def hardware(self) -> dict[str, list[Trial]]:
        labels = dict.fromkeys(result.hardware for result in self.results)
        return {label: [result for result in self.results if result.hardware == label] for label in labels}

    def difference(self, result: Trial, metric: str) -> float | None:
        """Return this result's difference from the original's first complete run.

        A changed replay is compared with a run on its own hardware, if there is one.
        """
        complete = [other for other in (self.original or self).results if other.state == "complete"]
        complete = [other for other in complete if _scored_alike(other, result)]
        alike = [other for other in complete if self.original and other.hardware == result.hardware]
        reference = next(iter(alike + complete), result)
        if reference is result or result.state != "complete":
            return None
        own = result.metrics.get(metric)
        other = reference.metrics.get(metric)
        return None if own is None or other is None else own - other

    def public(self, metric: str) -> dict[str, Any]:
        """Return it as `compare --json` prints it."""
        return {
            "config_digest": self.digest,
            "trial": self.first.number,
            "params": self.params,
            "replay_of": self.first.replay_of if self.changes else None,
            "changes": self.changes,
            "hardware": {
                label: [self._public_result(result, metric) for result in results]
                for label, results in self.hardware.items()
            },
        }

    def _public_result(self, result: Trial, metric: str) -> dict[str, Any]:
        return {
            "state": result.state,
            "failure_mode": result.failure.mode if result.failure else None,
            "metrics": result.public_metrics(),
            "versions": result.versions,
            "difference": self.difference(result, metric),
            "replay": result.replay,
            "run_id": result.run_id,
        }


def configurations(runs: Iterable[tuple[str, Trial]]) -> list[Configuration]:
    """Group `StoredSweep.runs` by configuration.

    They come in the order of their first runs, with each changed replay after its original.
    """
    found: dict[str, Configuration] = {}
    for _, run in runs:
        if run.hardware:  # else it has not reached a device
            found.setdefault(run.config_digest, Configuration(run.config_digest)).results.append(run)
    for configuration in found.values():
        if configuration.changes:
            configuration.original = found.get(configuration.first.replay_of or "")
    places = {digest: place for place, digest in enumerate(found)}
    return sorted(found.values(), key=lambda one: (places[(one.original or one).digest], bool(one.original)))


def table(compared: Sequence[Configuration], objectives: Sequence[Objective]) -> tuple[list[str], list[list[str]]]:
    """Return headers, and a row of plain text for each run."""
    loss = loss_metric(objectives)
    others = [objective.name for objective in objectives if objective.metric.source in ("answers", "reported")]
    others = [name for name in others if name != loss]
    rows = []
    for configuration in compared:
        results = [result for results in configuration.hardware.values() for result in results]
        for index, result in enumerate(results):
            changes = describe_params(configuration.changes)
            settings = f"with {changes}" if changes else describe_params(configuration.params)
            difference = configuration.difference(result, loss)
            rows.append(
                [
                    "" if index else str(configuration.first.number),
                    "" if index else settings,
                    _place(result),
                    result.failure.mode if result.failure else result.state,
                    format_score(loss, result.metrics.get(loss)),
                    "" if difference is None else f"{difference:+z.4f}",
                    *(format_score(name, result.metrics.get(name)) for name in (*others, *RESOURCES)),
                ]
            )
    return ["trial", "settings", "hardware", "outcome", loss, "difference", *others, *map(header_of, RESOURCES)], rows


def _place(result: Trial) -> str:
    """Return the hardware, and any limit or plan that a replay put on it."""
    how = describe_params({key: value for key, value in (result.replay or {}).items() if may_change(key)})
    return f"{result.hardware} ({how})" if how else result.hardware


def _newest(configuration: Configuration) -> dict[str, Trial]:
    return {_place(result): result for result in configuration.results if result.finished}


def disagreements(compared: Sequence[Configuration]) -> Iterator[str]:
    """Yield what fails in one place and works in another, and what a change has fixed, by each place's newest run."""
    for configuration in compared:
        newest = _newest(configuration)
        failures = {place: result.failure for place, result in newest.items() if result.failure}
        # A trial that was pruned before the step at which the others failed says nothing.
        last = max((failure.step for failure in failures.values()), default=0)
        working = [
            place
            for place, result in newest.items()
            if result.state == "complete" or (result.state == "pruned" and result.metrics.get("steps", 0) > last)
        ]
        if failures and working:
            failing = ", ".join(f"{place} ({failure.mode})" for place, failure in failures.items())
            yield f"{configuration.name} fails on {failing} and works on {', '.join(working)}"
        original = configuration.original
        if original:
            for place, result in _newest(original).items():
                if result.failure and place in working:
                    yield (
                        f"{original.name} fails on {place} ({result.failure.mode}) and works there with "
                        f"{describe_params(configuration.changes)}"
                    )


def differing_versions(compared: Sequence[Configuration]) -> dict[str, dict[str, list[str]]]:
    """Return for each library that has run in several versions: the hardware that had each."""
    seen: dict[str, dict[str, list[str]]] = {}
    for result in (result for configuration in compared for result in configuration.results):
        for library, version in result.versions.items():
            labels = seen.setdefault(library, {}).setdefault(version, [])
            if result.hardware not in labels:
                labels.append(result.hardware)
    return {library: versions for library, versions in sorted(seen.items()) if len(versions) > 1}


def _scored_alike(one: Trial, other: Trial) -> bool:
    """Return whether two runs were scored on the same tokens. A replay was checked against its original."""
    if one.replay is not None or other.replay is not None:
        return True
    if one.fingerprint and other.fingerprint:
        return one.fingerprint.held_out == other.fingerprint.held_out
    bases = [trial.metrics["base_eval_loss"] for trial in (one, other) if "base_eval_loss" in trial.metrics]
    return len(bases) < 2 or losses_agree(bases[0], bases[1], one.config)


def _scored_differently(compared: Sequence[Configuration]) -> Iterator[str]:
    """Yield a notice for each run that was scored on other tokens, as one from another release may be."""
    for configuration in compared:
        for result in configuration.results:
            if not _scored_alike(configuration.first, result):
                yield (
                    f"{configuration.name} was scored on other tokens on {result.hardware} than on "
                    f"{configuration.first.hardware}, so no difference is given"
                )


def notices(compared: Sequence[Configuration]) -> list[str]:
    """Return the sentences that go under the table."""
    versions = (
        f"{library} differs: {'; '.join(f'{version} on ' + ', '.join(labels) for version, labels in found.items())}"
        for library, found in differing_versions(compared).items()
    )
    sentences = (*disagreements(compared), *_scored_differently(compared))
    return [*(sentence[0].upper() + sentence[1:] for sentence in sentences), *versions]
