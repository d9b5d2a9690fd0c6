"""A command's words and config: values stay what they were, whatever they hold."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from engine.command.rendering import escaped, launch_of
from engine.errors import InputError
from orchestrator.spec.loading import load_spec, read_spec
from orchestrator.spec.secrets import as_recorded

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(lambda text: "{" not in text[:1])
PLAIN = (
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False, allow_infinity=False) | TEXT
)
VALUES = st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner))


def launch(text, folder=Path()):
    return launch_of(read_spec(text, folder / "spec.yaml"), Path("/trial"), port=1234)


def test_booleans_lists_nulls_and_mappings_arrive_as_a_trainer_reads_them():
    found = launch("""
    command: {run: "go {args} --to={output}/x {port}"}
    args:
      bf16: false
      eval_strategy: no
      code: 007
      rate: 1e-4
      quoted: "1e-4"
      none: null
      targets: [q, v]
      minus: -x
      kwargs: {a: 1}
      kwargs.b: true
      output_dir: {output}
      prompt: "{instruction} {output}; $(rm) `x`"
    """)
    assert found.words == [
        *("go", "--bf16", "false", "--eval_strategy", "no", "--code", "007", "--rate", "0.0001", "--quoted", "1e-4"),
        *("--targets", "q", "v", "--minus=-x", "--kwargs", '{"a": 1, "b": true}', "--output_dir", "/trial/output"),
        *("--prompt", "{instruction} {output}; $(rm) `x`", "--to=/trial/output/x", "1234"),
    ]
    assert launch("command: {run: 'go {args}', booleans: switches}\nargs: {a: true, b: false}").words == ["go", "--a"]


def test_a_configs_other_values_keep_their_spelling_and_shared_parts_stay_apart(tmp_path):
    (tmp_path / "c.yaml").write_text("rate: 1e-4\nmode: no\noutput_dir: mine\na: &x {k: 1}\nb: *x\nsets: [{path: p}]\n")
    found = launch("command: {run: 'go {config}', config: c.yaml}\nargs: {a.k: 2, sets.0.path: q, c.d: 'no'}", tmp_path)
    assert found.words == ["go", "/trial/config.yaml"] and "rate: 1e-4\nmode: no\n" in found.config_text
    expected = {"a": {"k": 2}, "b": {"k": 1}, "sets": [{"path": "q"}], "c": {"d": "no"}, "output_dir": "/trial/output"}
    assert yaml.safe_load(found.config_text).items() >= expected.items()


@pytest.mark.parametrize(("name", "read"), [("c.yaml", yaml.safe_load), ("c.json", json.loads)])
@given(value=VALUES)
def test_any_value_reads_back_from_the_config(tmp_path_factory, name, read, value):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text('{"x": 0}')
    spec = load_spec({"command": {"run": "go {config}", "config": path}, "args": {"x": value}})
    assert read(launch_of(spec, Path(), port=0).config_text) == {"x": value}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command.run": "go | tee log"}, "no shell"),
        ({"command.run": "go $HOME"}, "no shell"),
        ({"command.run": "A=1 go"}, "command.env"),
        ({"command.run": "go 'a"}, "closing quotation"),
        ({"command.run": "go {outptu}"}, "did you mean {output}"),
        ({"command.run": "go --output_dir out"}, "same output_dir"),
        ({"command.run": "go {args}", "args.output_dir": "out"}, "every trial would write"),
        ({"command.run": "go {args.lr}", "args.lr": 1, "seed": 2}, "never reaches the program"),
        ({"command.run": "sudo docker run --gpus all image train {args}"}, "neither watch it nor end it"),
        ({"command.run": "deepspeed --num_gpus 4 t.py {args}"}, "devices_per_trial to 4"),
        ({"command.run": "go", "command.env": {"CUDA_VISIBLE_DEVICES": "1"}}, "same GPUs"),
        ({"command.run": "go {args.lr}"}, "has no value"),
        ({"command.run": "go {config}"}, "go together"),
        ({"command.run": "go", "optimizer.lr": 0.1}, "own engine"),
        ({"command.run": "go {args}", "space": {"adapter.rank": [1, 2]}}, "only `args` and `seed`"),
        ({"command.run": "go", "search.objective": "my_score"}, "which direction"),
        ({"command.run": "go", "model.name": "a/b"}, "both model.name and data.train"),
        ({"model.name": "a/b", "data.train": "d.csv", "args.lr": 1}, "no command.run"),
    ],
)
def test_what_cannot_work_is_refused(settings, words):
    with pytest.raises(InputError) as refusal:
        load_spec(settings)
    assert words in str(refusal.value)


def test_secrets_are_not_recorded():
    run = "go --hub_token hidden1 --api-key=hidden2 --db postgres://me:hidden3@db/x {args}"
    args = {"wandb": {"api_key": "hidden4"}, "hf_token": "hidden5", "eos_token": "<end>"}
    spec = load_spec({"command": {"run": run, "env": {"ANY": "hidden6"}}, "args": args}, ["args.token=hidden7"])
    recorded = as_recorded(spec).flat()
    assert "hidden" not in json.dumps(recorded) and recorded["args.eos_token"] == "<end>"


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("deepspeed --num_gpus={devices} --master_port 1 t.py", "deepspeed --master_port=1234 t.py"),
        ("uv run deepspeed -i localhost:5 t.py --include x", "uv run deepspeed --master_port=1234 t.py --include x"),
        (
            "accelerate launch --gpu_ids 3 -m a.b",
            "accelerate launch --gpu_ids=all --num_processes=1 --main_process_port=1234 -m a.b",
        ),
        ("torchrun --rdzv-backend=c10d t.py", "torchrun --rdzv-backend=c10d --rdzv_endpoint=localhost:1234 t.py"),
        ("conda run -n deepspeed python t.py --backend deepspeed", None),
    ],
)
def test_a_launcher_keeps_to_the_trials_gpus_and_port(run, expected):
    assert " ".join(launch(f"command: {{run: '{run}'}}").words) == (expected or run)


@given(st.lists(st.sampled_from(["{", "}", "output", "args", "args.a", "port", " ", "x"]), max_size=8).map("".join))
def test_the_users_own_braces_arrive_as_they_were(text):
    spec = load_spec({"command.run": f"go {shlex.quote(escaped(text))}"})
    assert launch_of(spec, Path(), port=0).words == ["go", text]
