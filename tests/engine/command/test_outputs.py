"""Which of a program's saves is the result. Each file holds the step of its weights."""

import os
import time

import pytest

from engine.command.outputs import Ending, Outputs, mark_as_ours

MODEL = "model.safetensors"
SHARD = "global_step8/zero_pp_rank_0_optim_states.pt"


def write(path, step, size=2000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(step).ljust(size))


def collect(tmp_path, saves=(), files=(), ours=(), best=None, has_loaded_best=False, saves_only_best=False):
    outputs = Outputs(tmp_path)
    outputs.begin_training(time.time() - 1)
    for name, step in dict(saves).items():
        write(tmp_path / name / MODEL, step)
        outputs.add_save(tmp_path / name, step)
    for name, step in dict(files).items():
        write(tmp_path / name, step)
    for name in ours:
        mark_as_ours(tmp_path / name)
    ending = Ending(outputs.output, 8, best and tmp_path / best, has_loaded_best, saves_only_best)
    result = outputs.collect_trainers(ending)
    found = (path for path in result.folder.rglob("*") if path.is_file())
    return result.step, {str(path.relative_to(result.folder)): int(path.read_text()) for path in found}


@pytest.mark.parametrize(
    ("layout", "step", "kept"),
    [
        ({"saves": {"output/checkpoint-4": 4, "output/checkpoint-8": 8, "output": 8}}, 8, {MODEL: 8}),
        ({"saves": {"output/checkpoint-4": 4, "output/final": 8}}, 8, {f"final/{MODEL}": 8}),
        ({"saves": {"output/checkpoint-4": 4, "output/checkpoint-final": 8}}, 8, {MODEL: 8}),
        ({"saves": {"copies/here/lora": 8, "copies/here/merged": 8}}, 8, {MODEL: 8, f"merged/{MODEL}": 8}),
        ({"saves": {"output/initial_model": 0, "output/checkpoint-8": 8}}, 8, {MODEL: 8}),
        ({"saves": {"output": 0, "output/checkpoint-8": 8}}, 8, {MODEL: 8}),
        ({"saves": {"copies/here/best": 6}}, 6, {MODEL: 6}),
        ({"saves": {"output/checkpoint-4": 4}, "files": {"output/checkpoint-4/optimizer.pt": 4}}, 4, {MODEL: 4}),
        ({"saves": {"output/checkpoint-4": 4}, "best": "output/checkpoint-4", "saves_only_best": True}, 4, {MODEL: 4}),
        (
            {"saves": {"output/checkpoint-4": 4, "output": 8}, "best": "output/checkpoint-4", "saves_only_best": True},
            8,
            {MODEL: 8, f"checkpoint-4/{MODEL}": 4},
        ),
        (
            {
                "saves": {"output/checkpoint-4": 4, "output/checkpoint-8": 8},
                "best": "output/checkpoint-4",
                "has_loaded_best": True,
            },
            4,
            {MODEL: 4},
        ),
        ({"files": {f"output/checkpoint-8/{SHARD}": 8}}, 8, {SHARD: 8}),
        ({"files": {"copies/here/weights.pt": 8}}, 8, {"weights.pt": 8}),
        ({"files": {"output/checkpoint-last/model.pt": 8}}, 8, {"checkpoint-last/model.pt": 8}),
        ({"saves": {"output/checkpoint-2": 2}, "ours": ["output/checkpoint-2"]}, 8, {}),
    ],
)
def test_the_result_has_the_weights_of_the_step_that_it_names(tmp_path, layout, step, kept):
    assert collect(tmp_path, **layout) == (step, kept)


def test_a_model_that_was_saved_without_its_tensors_makes_no_checkpoint_spare(tmp_path):
    outputs = Outputs(tmp_path)
    outputs.begin_training(time.time() - 1)
    write(outputs.output / "adapter_model.safetensors", 8, size=40)
    outputs.add_save(outputs.output, 8)
    write(outputs.output / "checkpoint-8" / SHARD, 8)
    assert (outputs.collect_trainers(Ending(outputs.output, 8, None, False, False)).folder / SHARD).exists()


def test_weights_from_before_the_training_are_not_the_result(tmp_path):
    write(tmp_path / "output" / "start" / "model.pt", 0)
    os.utime(tmp_path / "output" / "start" / "model.pt", (0, 0))
    assert collect(tmp_path, saves={"output/checkpoint-8": 8}) == (8, {MODEL: 8})
