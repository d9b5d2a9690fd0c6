"""The messages between the orchestrator and a worker, one JSON line each.

Every path is a path on the worker's machine: files cross through the worker interface.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.config import Checkpointing, Compile, ModelConfig, Precision, Takes, TrialConfig
from engine.facts import Counts, Device, Fingerprint, Kernel, Lengths, ModelFacts
from engine.failures.modes import Finding, Phase
from engine.scores import ExampleScores, MonitorMetric
from engine.serving import Serving

CHECK_FILE = "check.json"
"""In an adapter's folder: see `engine.evaluation.check_text`."""


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Plan(Value):
    """How a trial runs. It decides time and memory, never what is learned."""

    micro_batch_size: int
    pass_tokens: int | None = None
    """A pass takes as many of those examples as come to this many tokens."""
    checkpointing: Checkpointing = "none"
    packed: bool = False
    compile: Compile = "none"
    shared: bool = False
    """The tokens that packed sequences begin with alike, such as a system prompt or a pair's prompt, run once."""
    layers: tuple[int, ...] = ()
    """How many of the model's blocks each GPU holds, if they are split over several."""
    kernel: Kernel = "stock"

    @property
    def devices(self) -> int:
        return len(self.layers) or 1

    @property
    def plain(self) -> "Plan":
        """The plan without our fast paths. Padding takes room, so it runs one example at a time."""
        if not self.packed:
            return self.model_copy(update={"kernel": "stock"})
        return Plan(micro_batch_size=1, checkpointing=self.checkpointing, layers=self.layers)

    @property
    def has_fast_path(self) -> bool:
        return self != self.plain

    def __str__(self) -> str:
        parts = {
            f"micro-batch {self.micro_batch_size}": not self.pass_tokens,
            f"micro-batches of {self.pass_tokens or 0:,} tokens": self.pass_tokens,
            "padded": not self.packed,
            "shared prompts": self.shared,
            "oneDNN": self.kernel == "onednn",
            "recompute": self.checkpointing == "recompute",
            "offload and tiles": self.checkpointing == "offload",
            "graphs": self.compile != "none",
            "fused kernels": self.compile == "full",
            f"layers split {' + '.join(map(str, self.layers))} over {self.devices} GPUs": self.layers,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


class DataFile(Value):
    path: str
    digest: str


class Answer(Value):
    """A generated turn, and the turn that the data has in its place."""

    prompt: str
    """The turn before it."""
    reference: str
    answer: str
    ended: bool = True
    """The model ended it, and no limit did."""
    conversation: int | None = None
    """See `Examples.conversations`. Stores before format 3 lack it."""
    row: dict[str, Any] | None = Field(None, exclude=True)
    """The record that it belongs to, where a user's own metric takes those."""


class Reply(Value):
    text: str = ""
    ended: bool = True
    """The model ended it, and no limit did."""
    problem: str | None = None
    """Why the prompt could not be answered."""


class TemplateFacts(Value):
    chosen: str | None
    """The text that `model.chat_template` stands for."""
    prints_date: bool
    notices: list[str]
    reads_tool_calls: bool = True


class Message(Value):
    attempt: str = ""
    """`TRIAL.ATTEMPT`. A worker's events carry that of the job they answer."""


# To the worker


class Describe(Message):
    """Reads a model's config and tokenizer, never its weights."""

    model: ModelConfig


class Inspect(Message):
    """Reads a model's config and tokenizer, never its weights, and tokenizes the data."""

    model: ModelConfig
    tokens: tuple[str, ...] = ()
    """Every trial's `adapter.train_tokens`."""
    train: DataFile
    held_out: DataFile | None
    cutoffs: list[int]
    eval_cutoff: int
    takes: Takes = "good"
    """The training examples to count."""


class CutText(Message):
    """Cuts held-out text so that it fits every one of these models' tokenizers."""

    models: list[ModelConfig]
    tokens: tuple[str, ...] = ()
    held_out: DataFile
    cutoff: int


class TakeFingerprint(Message):
    """Works out what a trial with these settings would be trained and scored on today."""

    config: TrialConfig
    train: DataFile
    held_out: DataFile | None
    with_base_loss: bool
    """Also load the base model, and score it."""


class Show(Message):
    """Writes each example of a file of conversations as text. Reads only the model's tokenizer."""

    model: ModelConfig
    tokens: tuple[str, ...] = ()
    data: str


class Train(Message):
    config: TrialConfig
    plan: Plan
    train: DataFile
    held_out: DataFile | None
    checkpoint: str | None = None
    best_by: MonitorMetric = "eval_loss"
    """What picks the evaluation that is the trial's result, among those that tie on `ContinueDecision.cost`."""
    best_by_answers: bool = False
    """Its evaluations generate answers too, which the orchestrator scores."""
    rungs: list[float] = []
    """The shares of its length at which it is evaluated too, so that it can be paused there."""
    scored_rungs: list[float] = []
    """Those of `rungs` at which the objective judges it, where each evaluation does not measure that anyway."""
    retain: DataFile | None = None
    base_answers: bool = False
    """The base model answers the held-out prompts too."""
    measured: bool = False
    """Its memory or its speed ranks it, so a peak that repeats is worth some speed."""


class RunCommand(Message):
    """One attempt at a trial of the user's own program. Its paths are the same on the orchestrator's machine."""

    config: TrialConfig
    folder: str
    """Where the program's files go. The orchestrator has made it."""
    checkpoint: str | None = None
    is_watched: bool = False
    """An earlier attempt has shown that the program uses a Trainer."""
    objective: str
    needs_evaluation: bool
    """Its rungs and its result need the Trainer to evaluate."""
    wants_answers: bool
    run_started: float
    """A file from before this time is the user's, unless it is in `made`."""
    made: list[str] = []


class CommandOrders(Message):
    """The answer to `CommandStarted`."""

    rungs: list[int]
    last_step: int
    """Where the program is expected to end, or 0."""
    scores_start: bool = False
    """Score the model before it trains."""
    answers: int = 0
    """How many held-out examples have their prompts answered."""
    needs_answers: bool = False
    """The trial is ranked by them."""
    max_new_tokens: int | None = None


class ScoreCheckText(Message):
    """Makes the `CHECK_FILE` of an adapter that another program trained."""

    config: TrialConfig
    adapter: str
    sample: DataFile


class ContinueDecision(Message):
    """The answer to `Evaluated`."""

    go_on: bool
    save: bool = False
    """Write a checkpoint before stopping."""
    figures: dict[str, float] = {}
    """The scores of the evaluation's answers."""
    cost: float | None = None
    """The objective among those, signed so that lower is better."""
    is_postponed: bool = False
    """The answers could not be scored, so the next attempt begins with this evaluation."""


class Export(Message):
    config: TrialConfig
    adapter: str
    held_out: DataFile | None
    merged: bool
    questions: int = 0
    """How many held-out questions to answer, for checking a serving program against."""
    made_up: list[dict[str, Any]]
    """A question for the model card, which holds none of the user's data."""


class Check(Message):
    """Scores the text that was saved with an adapter, on a base model that may be another than its own."""

    config: TrialConfig
    adapter: str


class Generate(Message):
    config: TrialConfig
    adapter: str
    messages: list[dict[str, Any]]


class Assess(Message):
    """Scores a file with the base model, and then with an adapter."""

    config: TrialConfig
    adapter: str | None
    """With none, the model stands in its place."""
    data: DataFile
    batch_size: int
    answers: int | None
    """The adapter answers this many of the first conversations, or all."""
    base_answers: bool = True
    """The base model answers them too."""
    fits_limit: bool = False
    """Raise `generation.max_new_tokens`, if this file's references need that."""
    hardest: int
    """The adapter also answers this many, those with its highest loss."""
    preferences: bool


class AssessBaselines(Message):
    """Scores a file with the base model, alone and after `shots`, and with the adapter in `adapter.init_from`."""

    config: TrialConfig
    data: DataFile
    batch_size: int
    answers: int | None
    """This many of the first conversations are answered, or all."""
    preferences: bool
    shots: list[list[dict[str, Any]]]
    """The turns of each training example. Those that do not fit are dropped from the end."""


class Predict(Message):
    config: TrialConfig
    adapter: str
    questions: str
    """A file of conversations that lack their last answer."""
    skip: int
    batch_size: int


class Clock(Message):
    """Times a matrix multiplication of the shape that most of a model's work has."""

    precision: Precision
    inputs: int
    outputs: int


class MakeTinyModel(Message):
    pass


# From the worker, while a job runs


class Ready(Message):
    device: Device


class Position(Message):
    phase: Phase
    step: int = 0
    done: int = 0
    """Records tokenized so far."""
    downloaded: int = 0
    """Bytes of the model's weights that have arrived so far."""


class Started(Message):
    steps: int
    first_step: int
    counts: Counts
    fingerprint: Fingerprint
    metrics: dict[str, float]


class TrainingExample(Value):
    """One of a program's training examples, as text with its special tokens."""

    text: str
    prompt: str | None = None
    """The part before the first token that is trained on, where the example shows that."""


class ProgramQuestion(Value):
    example: int
    prompt: str
    reference: str
    """With its special tokens, but for the one that ends it."""
    row: dict[str, Any] = {}


class ProgramHeldOut(Value):
    """A Trainer's own held-out examples."""

    why_not: str | None = None
    """Why they cannot be scored at all."""
    why_no_answers: str | None = None
    digest: str = ""
    """A digest of their tokens."""
    probe: float = 0.0
    """The loss on a few of them before training, which tells two starting models apart."""
    groups: list[str] = []
    questions: list[ProgramQuestion] = []
    special_tokens: list[str] = []


class ExamplesScored(Message):
    """The scores of a Trainer's weights at this step on its `ProgramHeldOut`."""

    step: int
    nats: list[float]
    tokens: list[int]
    replies: list[Reply]
    """The replies to its first questions, in order."""


class CommandStarted(Message):
    """Sent once for each Trainer that the program runs, or at the first metrics of a program that has none."""

    steps: int
    """0 if that is not known."""
    first_step: int = 1
    earlier_steps: int = 0
    """The steps of the Trainers that the program has run before this one."""
    is_watched: bool = False
    """It uses `transformers.Trainer`."""
    can_resume: bool = False
    has_held_out: bool = False
    fields: list[str] = []
    """What the hook could set in the configs that the program has made, if it was asked to set any."""
    settings: dict[str, str] = {}
    """What the Trainer and its model really got."""
    hyperparameters: dict[str, float] = {}
    held_out_tokens: int = 0
    """How many tokens of the first held-out examples a loss is taken on. 0 if that is not known."""
    examples_seen: int = 0
    """How many examples the Trainer will train on, counting each time that it meets one."""
    held_out: ProgramHeldOut = ProgramHeldOut(why_not="the program uses no transformers.Trainer")
    example: TrainingExample | None = None
    versions: dict[str, str] = {}
    startup_seconds: float = 0.0


class Noticed(Message):
    text: str


class FileRead(Message):
    """The program reads this file of the user's."""

    path: str


class FileMade(Message):
    """The program has made this file outside its trial's folder."""

    path: str


class Stepped(Message):
    step: int
    metrics: dict[str, float]


class Evaluated(Message):
    step: int
    metrics: dict[str, float]
    rung: bool = False
    extra: bool = False
    """Made only for a rung, so it can never be the trial's result."""
    scored_rung: bool = False
    answers: list[Answer] = []


class Replied(Message):
    """The replies to the next few questions, in order."""

    replies: list[Reply]


class Checkpointed(Message):
    path: str


class CheckpointOutdated(Message):
    """The program has done more since its last checkpoint than resuming from there would undo."""


# From the worker, to end a job


class Result(Message):
    pass


class Described(Result):
    facts: ModelFacts


class Inspected(Result):
    facts: ModelFacts
    train: Lengths
    held_out: Lengths | None
    counts: dict[int, Counts]
    held_out_counts: Counts | None
    longest_reference: int = 0
    """The tokens in the longest held-out answer."""
    example: list[tuple[str, bool]]
    """The first training example, as runs of text and whether each is trained."""
    vocabulary_digest: str
    template: TemplateFacts


class Fingerprinted(Result):
    fingerprint: Fingerprint
    counts: Counts
    base_loss: float | None
    facts: ModelFacts
    prints_date: bool
    references: list[str]
    """The right answers to the held-out turns that the trial answers."""
    rewrites_answers: bool
    """Reasoning, markup or tool calls in its answers are not scored as they were generated."""


class Shown(Result):
    path: str
    remarks: dict[str, int]
    notices: list[str]


class Clocked(Result):
    flops: float


class Made(Result):
    path: str


class Trained(Result):
    state: Literal["complete", "stopped"]
    metrics: dict[str, float]
    adapter: str | None = None
    answers: list[Answer] = []
    base_answers: list[Answer] = []
    held_out: ExampleScores | None = None
    """At the step that is its result."""
    retain: ExampleScores | None = None


class Exported(Result):
    path: str
    loss: float
    expected_loss: float | None
    """What the examples saved with the adapter scored in training, if those were scored here."""
    held_out_tokens: str | None
    """Their digest, as in a `Fingerprint`."""
    merged_path: str | None
    merged_loss: float | None
    facts: ModelFacts
    quantization: str
    example: str
    """The made-up question in the chat template."""
    plain: bool
    """It was trained on plain text, with no chat template."""
    serving: Serving


class Checked(Result):
    loss: float
    expected_loss: float
    facts: ModelFacts


class Generated(Result):
    base: str
    adapter: str


class Assessed(Result):
    cutoff: int
    counts: Counts
    unrendered: dict[str, int]
    adapter: ExampleScores
    base: ExampleScores
    answers: list[Answer]
    base_answers: list[Answer]
    max_new_tokens: int


class BaselinesAssessed(Result):
    base: ExampleScores
    shots: int = 0
    """How many of the few-shot examples fitted in the prompt."""
    few_shot_answers: list[Answer] = []
    start: ExampleScores | None = None
    start_answers: list[Answer] = []


class Predicted(Result):
    pass


class Failed(Result):
    finding: Finding
    phase: Phase
    step: int
    traceback: str = ""
    cause: Literal["input", "trial", "fast_path", "error", "outside", "signal", "suspect", "lost"]
    """`trial`: one of our guards named it. `error`: a library raised it. `outside`: a disk or a server failed us.
    `suspect`: a hang or NaN that the plain plan may not have. `lost`: killed from outside."""
    peak_bytes: int = 0
    taken: tuple[int, ...] = ()
    """After running out of GPU memory, what other processes held then. See `Device.taken`."""


def encode(message: Message) -> str:
    return f"{type(message).__name__} {message.model_dump_json()}\n"


def decode(line: str) -> Message:
    name, _, body = line.partition(" ")
    return _MESSAGES[name].model_validate_json(body)


_MESSAGES = {kind.__name__: kind for kind in (*Message.__subclasses__(), *Result.__subclasses__())}
