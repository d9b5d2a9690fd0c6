"""What `init` knows of each training program."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    name: str
    launcher: str
    """A regular expression for its command line."""
    own_keys: frozenset[str]
    """Keys that only its configs have."""
    rank: str
    default_rank: int
    default_learning_rate: float
    held_out_keys: tuple[str, ...] = ()
    """Any of these gives it data to evaluate on. The first is a share of the training data."""
    output: str = "output_dir"
    has_trainer: bool = True
    """It is built on `transformers.Trainer`, and so takes that one's arguments."""


LLAMA_FACTORY = Program(
    name="LLaMA-Factory",
    launcher=r"llamafactory|\blmf\b",
    own_keys=frozenset({"stage", "finetuning_type", "cutoff_len", "lora_target"}),
    rank="lora_rank",
    default_rank=8,
    default_learning_rate=5e-5,
    held_out_keys=("val_size", "eval_dataset"),
)
PROGRAMS = (
    LLAMA_FACTORY,
    Program(
        name="Axolotl",
        launcher=r"\baxolotl\b",
        own_keys=frozenset({"base_model", "sequence_len", "micro_batch_size"}),
        rank="lora_r",
        default_rank=8,
        default_learning_rate=2e-4,
        held_out_keys=("val_set_size", "test_datasets"),
    ),
    Program(
        name="ms-swift",
        launcher=r"\bswift (sft|rlhf|pt)\b",
        own_keys=frozenset({"train_type", "tuner_type", "split_dataset_ratio"}),
        rank="lora_rank",
        default_rank=8,
        default_learning_rate=1e-4,
        held_out_keys=("split_dataset_ratio", "val_dataset"),
    ),
    Program(
        name="TRL",
        launcher=r"\btrl (\w+)\b|trl/scripts",
        own_keys=frozenset({"use_peft", "lora_r", "dataset_name", "lora_target_modules"}),
        rank="lora_r",
        default_rank=16,
        default_learning_rate=2e-5,
    ),
    Program(
        name="verl",
        launcher=r"\bverl\.trainer\.",
        own_keys=frozenset(),
        rank="lora_rank",
        default_rank=0,
        default_learning_rate=1e-6,
        output="trainer.default_local_dir",  # it resumes by itself from whatever is there
        has_trainer=False,
    ),
)
TRAINER = Program(
    name="your own program",
    launcher="",
    own_keys=frozenset(),
    rank="lora_r",
    default_rank=8,
    default_learning_rate=5e-5,
)


def program_of_config(keys: Collection[str], fewest: int = 1) -> Program | None:
    """Return the program that has at least this many of its own keys among these."""
    return next((program for program in PROGRAMS if len(program.own_keys.intersection(keys)) >= fewest), None)
