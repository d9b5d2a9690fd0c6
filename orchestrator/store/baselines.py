"""How the cheap alternatives to tuning did on a trial's held-out rows."""

from pathlib import Path
from typing import Literal

from engine.files import write_whole
from engine.protocol import Answer, Value
from engine.scores import ExampleScores
from orchestrator.store.journal import metric_key
from orchestrator.store.trial_files import TrialFiles, read_answers, write_answers

BASELINES = "baselines"
BASELINE_SCORES = f"{BASELINES}/scores.json"
BaselineName = Literal["base", "few_shot", "constant", "start"]


class Scores(Value):
    metrics: dict[str, float] = {}
    held_out: ExampleScores | None = None
    answer_values: dict[str, list[list[float]]] = {}
    """As in `RowScores`."""


class BaselineScores(Value):
    """The scores of a trial's baselines. A tracking server gets it whole, so it holds no text of the data."""

    inputs: str = ""
    """A digest of all that the scores depend on. It is empty if some could not be scored."""
    baselines: dict[BaselineName, Scores]
    shots: int = 0
    """How many training examples `few_shot` was given."""
    parameters: int | None = None
    """The size of the base model."""
    classifier: Scores | None = None
    """The trial's own scores as a classifier, where its answers are labels and no objective scored them."""
    answer_groups: list[int] = []
    """For each answer that `classifier` scored."""


def keep_baseline_scores(files: TrialFiles, scores: BaselineScores) -> None:
    """Keep them in the trial's artifacts, and in its journal, which takes them to MLflow."""
    (files.artifacts / BASELINES).mkdir(parents=True, exist_ok=True)
    write_whole(files.artifacts / BASELINE_SCORES, scores.model_dump_json())
    figures = {
        metric_key(f"{BASELINES}/{name}/{metric}"): value
        for name, baseline in scores.baselines.items()
        for metric, value in baseline.metrics.items()
    }
    files.journal.append(metrics=figures, folder=BASELINES)


def read_baseline_scores(path: Path | None) -> BaselineScores | None:
    if path and path.exists():
        return BaselineScores.model_validate_json(path.read_bytes())
    return None


def private_file(files: TrialFiles, name: str) -> Path:
    """Return where a baseline's answers or examples are kept. They are the user's data, so they are no artifacts."""
    return files.folder / BASELINES / f"{name}.json"


def keep_baseline_answers(files: TrialFiles, name: BaselineName, answers: list[Answer]) -> None:
    path = private_file(files, name)
    path.parent.mkdir(exist_ok=True)
    write_answers(path, answers)


def read_baseline_answers(files: TrialFiles, name: BaselineName) -> list[Answer]:
    return read_answers(private_file(files, name))
