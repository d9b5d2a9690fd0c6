import json
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from engine.command.tails import MetricsTail, PrintedOutput, Tail


@given(st.text("aé語 \n\r", max_size=40), st.lists(st.integers(0, 120), max_size=5))
def test_lines_do_not_depend_on_where_the_writes_end(tmp_path_factory, text, cuts):
    path = tmp_path_factory.mktemp("tail") / "log"
    tail = Tail(path)
    content = text.encode()
    found = []
    for end in sorted(cuts):
        path.write_bytes(content[:end])
        found += tail.lines(is_last=False)
    path.write_bytes(content)
    found += tail.lines(is_last=True)
    assert found == [line for line in text.replace("\r", "\n").split("\n") if line.strip()]


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=8), st.sampled_from(["all", "latest", "window"]), st.booleans()
)
def test_a_rewritten_metrics_file_gives_each_record_once(tmp_path_factory, values, keeps, ends_line):
    path = tmp_path_factory.mktemp("tail") / "metrics"
    tail = MetricsTail(path)
    lines = [json.dumps({"step": step, "score": value}) for step, value in enumerate(values)]
    found = []
    for end in range(1, len(lines) + 1):
        start = {"all": 0, "latest": end - 1, "window": max(0, end - 3)}[keeps]
        path.write_text("\n".join(lines[start:end]) + "\n" * ends_line)
        found += tail.lines(is_last=False)
    assert [*found, *tail.lines(is_last=True)] == lines


def test_a_rewritten_metrics_file_may_end_with_an_earlier_value(tmp_path):
    tail = MetricsTail(tmp_path / "metrics")
    found = []
    for value in (1, 2, 1):
        (tmp_path / "metrics").write_text(json.dumps({"score": value}))
        found += tail.lines(is_last=False)
    assert json.loads([*found, *tail.lines(is_last=True)][-1]) == {"score": 1}


def test_a_flood_is_cut_in_flat_memory_and_its_losses_and_its_end_are_found(tmp_path, capsys):
    with (tmp_path / "log").open("w") as log:
        for step in range(60):
            log.write("computing the loss for another batch of rows\n" * 25_000 + f"step {step} | Loss: 1.5\n")
        log.write("ValueError: the end")
    printed = PrintedOutput(tmp_path / "log")
    losses = []
    tracemalloc.start()
    while not printed.has_grown or printed.is_behind:
        losses += [line for line in printed.lines(is_last=True) if line.startswith("step")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    printed.flush()
    assert len(losses) == 60 and peak < 16 * 2**20
    kept = printed.kept.read_text()
    assert kept == capsys.readouterr().out and len(kept) < 3 * 2**20
    assert "bytes of output are left out" in kept and printed.last_line == "ValueError: the end"
