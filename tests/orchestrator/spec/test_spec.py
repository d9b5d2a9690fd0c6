import pickle
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.spec.loading import load_spec, parse_overrides, read_spec
from orchestrator.spec.objectives import Objective
from orchestrator.spec.settings import FIELDS
from orchestrator.spec.writing import dump_trial
from tests.support import ROOT

BASE = "model: {name: org/model}\ndata.train: train.csv\n"
SWEEP = """\
space:
  model.quantization: [none, int8]
  model.int8_threshold: {low: 3, high: 8, when: {model.quantization: int8}}
  adapter.rank: [4, 8]
  train.steps: [10, 20]
search:
  start_with: [{adapter.rank: 64, seed: 1}, {adapter.rank: 2}]
"""


def spec_of(text="", *overrides):
    return read_spec(BASE + text, ROOT / "spec.yaml", overrides)


def error_of(text="", *overrides):
    with pytest.raises(InputError) as caught:
        spec_of(text, *overrides)
    return str(caught.value).replace(f"{ROOT}/", "")


def test_two_keys_make_one_training_run(tmp_path):
    path = tmp_path / "我的 sweep.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + BASE.replace("\n", "\r\n").encode())
    spec = load_spec(path)
    assert (spec.name, spec.folder, spec.trial_count) == ("我的 sweep", tmp_path, 1)
    assert spec.trial({}) == TrialConfig(model={"name": "org/model"}, data={"train": str(tmp_path / "train.csv")})
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("optimizer.eps", "1e-8", 1e-8),
        ("optimizer.lr", "'2E-4'", 2e-4),
        ("train.steps", "1e3", 1000),
        ("train.steps", "010", 10),
        ("data.cutoff_len", "102_400", 102400),
        ("model.revision", "1234567", "1234567"),
        ("model.revision", "1e10", "1e10"),
        ("model.revision", "2024-01-02", "2024-01-02"),
        ("model.revision", "null", None),
        ("model.precision", "BF16", "bf16"),
        ("data.system", "no", "no"),
        ("data.system", "'null'", "null"),
        ("data.eval", "None", "none"),
        ("adapter.rslora", "yes", True),
        ("adapter.targets", "[0, on]", ["0", "on"]),
        ("limits.trial_time", "90", 90),
    ],
)
def test_a_value_is_read_as_its_settings_type(key, written, value):
    assert spec_of(f"{key}: {written}").flat()[key] == value
    assert parse_overrides([f"{key}={written}"]) == {key: value}


def test_anchors_and_merges():
    spec = spec_of(
        "name: 007\nspace:\n  optimizer.lr: &r {low: 1e-4, high: 0.1}\n  optimizer.eps: {<<: *r, high: 0.2}\n"
    )
    assert spec.name == "007"
    assert spec.space.extremes("optimizer.eps") == [1e-4, 0.2]


def test_all_errors_come_at_once():
    assert error_of(
        "adapter:\n  rnak: 4\n  dropout: 1\nspace:\n  optimizer.name: [adamw, sdg]\n", "lr=1"
    ).splitlines() == [
        "4 problems",
        "  --set: lr: not a setting; did you mean optimizer.lr?",
        "  spec.yaml, line 4: adapter.rnak: not a setting; did you mean adapter.rank?",
        "  spec.yaml, line 5: adapter.dropout: must be a number (at least 0 and below 1), not '1'",
        "  spec.yaml, line 7: space.optimizer.name: must be adamw, adam, sgd, adamw_8bit or paged_adamw_8bit, "
        "not 'sdg'; did you mean sgd?",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimiser: {lr: 1}", "line 3: optimiser: not a setting; did you mean optimizer?"),
        ("train: {learning_rate: 1}", "did you mean optimizer.lr?"),
        ("folder: /", "folder: not a setting"),
        ("adapter: lora", "adapter: must be a mapping"),
        ("adapter.rank: true", "must be a whole number (above 0), not 'true'"),
        ("adapter.rank: 4.5", "must be a whole number"),
        ("adapter.rslora: 1", "must be true or false"),
        ("optimizer.lr: .nan", "must be a number"),
        ("optimizer.lr: 1e999", "must be a number"),
        ("data.eval: 10", "a number (above 0 and below 1)"),
        ("data.eval: {hub: a/b, splt: test}", "data.eval.splt: not a key here; did you mean split?"),
        ("data.eval: {split: test}", "needs path or hub"),
        ("limits.memory: 16", "'16' is not a size"),
        ("name: a/b", "cannot name a folder"),
        ("name: ..", "cannot name a folder"),
        ("data: {prompt: a, response: {ref}}", 'put the text in quotes: "{ref}"'),
        ("data:\n  prompt: Describe: {mr}", 'line 4: prompt: put the text in quotes, as in prompt: "Describe: {mr}"'),
        ("data:\n  prompt: {a} and {b}", "put the text in quotes"),
        ("data.prompt: '{a}'", "data.prompt: needs data.response too"),
        ("data.response: '{a}'", "data.response: needs data.prompt too"),
        ("seed: 1\nseed: 2", "line 4: seed: given twice; the first is at spec.yaml, line 3"),
        ("model.name: other", "model.name: given twice"),
        ("train:\n\tsteps: 1", "line 4: YAML does not allow a tab"),
        ("name:\xa0a\nseed: 1", "line 3: U+00A0 only looks like a space"),
        ("train:\n\xa0\xa0steps: 1", "line 4: U+00A0 only looks like a space"),
        ("seed: 1\n---\nseed: 2", "line 5: a second YAML document"),
        ("seed: !!python/name:os.getcwd", "tags are not read"),
        ("data.eval: *.csv", "not valid YAML"),
        ("name: a\x00", "line 3: the character U+0000"),
        ("train: {steps: 1, epochs: 1}", "not both"),
        ("search.objective: rouge", "did you mean rouge_l?"),
        ("search.objective: {name: eval_loss, direction: maximize}", "the direction of eval_loss is minimize"),
        ("search.objective: {name: exact_match, pattern: '('}", "not a regular expression"),
        ("search.objective: {name: bleu, pattern: a}", "only exact_match takes a pattern"),
        ("search.objective: [bleu, {name: bleu}]", "twice"),
        ("search: {objective: [bleu, eval_loss], pruner: median}", "cannot prune with several objectives"),
        ("data.eval: none\nsearch.objective: bleu", "no held-out prompts for the objective bleu"),
        ("data.eval: none\nspace: {seed: [1, 2]}", "a space cannot be ranked"),
        ("search.start_with: [{data.seed: 1}]", "search.start_with.data.seed: cannot differ between trials"),
        ("search.start_with: [{train.steps: 1, train.epochs: 1}]", "not both"),
    ],
)
def test_refusals(text, message):
    assert message in error_of(text)


def test_files_that_cannot_be_read(tmp_path):
    path = tmp_path / "spec.yaml"
    with pytest.raises(InputError, match="No such file"):
        load_spec(path)
    for content, message in [
        (b"", r"(?s)model.name: missing.*data.train: missing|data.train: missing.*model.name: missing"),
        (b"seed: 1\nname: caf\xe9", "line 2: not UTF-8"),
        (b"#" * 300_000, "256 KiB"),
        (b"- a", "must be a mapping"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_spec(path)


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 100_000,
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1000)),
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]",
    ],
    ids=["nesting", "wide aliases", "deep aliases", "long text"],
)
def test_limits_are_refused_quickly(text):
    start = time.process_time()
    assert "limit" in error_of(text)
    assert time.process_time() - start < 2


def test_paths_are_relative_to_the_spec_and_overrides_to_the_current_folder(tmp_path, monkeypatch):
    folder = tmp_path / "specs"
    (folder / "local").mkdir(parents=True)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.chdir(tmp_path)
    (folder / "a.yaml").write_text(
        "data: {train: [~/a.csv, {path: ../*.json, columns: {input: }}, {hub: org/set}]}\n"
        "space: {model.name: [local, ./missing, org/model]}\n"
    )
    spec = load_spec("specs/a.yaml", ["data.eval=dev.csv", "space.adapter.init_from=[old, null]"])
    home, globbed, hub = spec.data.train
    assert (home, globbed.path, hub.hub) == ("/home/someone/a.csv", f"{tmp_path}/*.json", "org/set")
    assert globbed.columns == {"input": ""}
    assert spec.data.eval == f"{tmp_path}/dev.csv"
    assert spec.space.extremes("adapter.init_from") == [f"{tmp_path}/old", None]
    assert spec.space.extremes("model.name") == ["local", "./missing", "org/model"]
    names = [spec.trial({"model.name": name}).model.name for name in spec.space.extremes("model.name")]
    assert names == [f"{folder}/local", f"{folder}/missing", "org/model"]


def test_set_pins_a_swept_key():
    spec = spec_of(SWEEP, "adapter.rank=16", "model.quantization=nf4", "train.epochs=2")
    assert spec.space.keys == ()
    assert spec.search.start_with == ({"seed": 1},)
    trial = spec.trial({})
    assert (trial.adapter.rank, trial.model.quantization, trial.train.epochs, trial.train.steps) == (16, "nf4", 2, None)


def test_set_changes_the_space():
    overrides = ["space.model.quantization=[none, nf4]", "space.adapter.rank=null", "space.seed={low: 0, high: 2}"]
    overrides += ["search.sampler=grid", "data.prompt=Q: {a} ", 'data.response="{b}\\n"']
    spec = spec_of(SWEEP, *overrides)
    assert (spec.space.keys, spec.space.size) == (("model.quantization", "train.steps", "seed"), 12)
    assert (spec.data.prompt, spec.data.response) == ("Q: {a} ", "{b}\n")
    assert read_spec(BASE + SWEEP, ROOT / "spec.yaml", parse_overrides(overrides)) == spec


@pytest.mark.parametrize(
    ("override", "message"),
    [("seed", "write KEY=VALUE"), ("space.seed=[1", "space.seed: not valid YAML"), ("space.sed=null", "mean seed?")],
)
def test_bad_overrides(override, message):
    with pytest.raises(InputError, match=message):
        parse_overrides([override])


def test_objectives_know_their_direction():
    spec = spec_of(
        "search.objective: [peak_memory_gib, {name: exact_match, pattern: '\\d+'}, a.b:c, {name: 'a:d', "
        "direction: minimize}]"
    )
    assert [(o.name, o.direction, o.pattern, o.metric.is_generated) for o in spec.search.objectives] == [
        ("peak_memory_gib", "minimize", None, False),
        ("exact_match", "maximize", r"\d+", True),
        ("a.b:c", "maximize", None, True),
        ("a:d", "minimize", None, True),
    ]


def test_a_password_is_never_shown():
    uri = "postgresql://me:hunter2" + "x" * 80 + "@db/runs"
    spec = spec_of(f"tracking.uri: {uri}")
    assert spec.tracking.uri == uri
    shown = [repr(spec), str(spec), error_of("", f"tracking.uri {uri}"), error_of("", f"tracking.url={uri}")]
    shown += [error_of(text.replace("U", uri)) for text in ("tracking: U", "tracking: {uri:U}", "tracking.uri: 'U")]
    assert not any("hunter2" in text for text in shown)


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.sampled_from(["no", "~", "1e3", "{a}"]),
    lr=st.floats(min_value=1e-12, max_value=1e20),
    name=st.sampled_from(["007", "null", "试验 3", "a: b #c"]),
)
def test_a_dumped_trial_reads_back_equal(text, lr, name):
    values = {"data.prompt": text, "data.response": text, "optimizer.lr": lr, "adapter.targets": ["q_proj"]}
    trial = spec_of("data.eval: [{hub: a/b, roles: {x: user}}, {path: b.csv, columns: {input: ''}}]").trial(values)
    objectives = (Objective(name="exact_match", pattern=r"(\d+)"), Objective(name="a:b", direction="minimize"))
    spec = read_spec(dump_trial(trial, name, objectives), ROOT / "elsewhere" / "trial.yaml")
    assert (spec.trial({}), spec.name, spec.search.objectives) == (trial, name, objectives)


FRAGMENTS = ["[", "]", "{", "}", ", ", ": ", "\n", "\n  ", "- ", "'", '"', "&a ", "*a", "<<", "1", "0", "1e-3", "~"]
FRAGMENTS += ["low: ", "high: ", "step: ", "when: ", "choices: ", "seed", "name", "path", "all", "true", "\\U"]
KEYS = st.sampled_from([prefix + key for prefix in ("", "space.") for key in FIELDS])


@given(st.lists(st.tuples(KEYS, st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)), max_size=3))
def test_any_text_gives_a_spec_or_a_message(entries):
    for text, overrides in ("\n".join(f"{k}: {v}" for k, v in entries), []), ("", [f"{k}={v}" for k, v in entries]):
        try:
            spec = spec_of(text, *overrides)
        except InputError:
            continue
        spec.trial(spec.space.sample(lambda dimension: dimension.ends[-1]))
