"""The report and MLflow's UI, in a real browser."""

import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlparse

import psutil
import pytest
from typer.testing import CliRunner

from finesweep.cli import app
from orchestrator.report.page import render
from orchestrator.results.ranking import ranked
from orchestrator.results.stored import StoredSweep
from orchestrator.store.store import Store
from tests.orchestrator.made_up import crowded
from tests.orchestrator.reported import HARDWARE, MARKUP, NAME, shared_store
from tests.support import COMMAND, finesweep, wait_for

pytestmark = pytest.mark.xdist_group("report")

HOST = "127.0.0.1"
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]
PATIENCE_MS = 90_000
SCREENS = ((390, 844), (1366, 768), (1920, 1080))
LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny):
    return shutil.copytree(shared_store(tmp_path_factory, tiny), tmp_path_factory.mktemp("ui") / "mlruns")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE_MS)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    outside = []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    with browser.new_context(viewport={"width": 1800, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.route(lambda url: urlparse(url).scheme != "file" and urlparse(url).hostname != HOST, refuse)
        yield context.new_page()
    assert not outside


def listening(processes):
    found = (connection for process in processes for connection in process.net_connections())
    return {tuple(connection.laddr) for connection in found if connection.status == psutil.CONN_LISTEN}


@pytest.fixture
def ui(store, tmp_path):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with (tmp_path / "errors").open("a") as errors:
        process = psutil.Popen(
            [*COMMAND, "ui", "--store", store, "--port", str(port)],
            env=os.environ | {"MLFLOW_STATIC_PREFIX": "/team"},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
    yield process
    if process.poll() is None:
        process.terminate()
    process.communicate()


def assert_stops_quietly(ui, number, errors):
    """Signals the whole group, as a terminal does."""
    family = ui.children(recursive=True)
    os.killpg(ui.pid, number)
    assert ui.wait(60) == 0
    assert errors.read_text() == ""
    assert family and not psutil.wait_procs(family, timeout=10)[1]


def test_the_report_shows_text_as_text_and_asks_for_nothing(store, page, tmp_path):
    out, requests, complaints = tmp_path / "report.html", [], []
    CliRunner().invoke(app, ["report", NAME, "--out", str(out), "--store", str(store)], catch_exceptions=False)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(out.as_uri())
    assert (requests, complaints, page.locator("script, img").count()) == ([out.as_uri()], [], 0)
    assert page.locator("h1").inner_text() == NAME
    assert MARKUP in page.locator("#answers").inner_text()
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("figure > svg").all()] == [True] * 7
    page.get_by_role("link", name="nonfinite").first.click()
    assert "Raise optimizer.eps" in page.locator(":target").inner_text()
    for width, height in SCREENS:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(LAYOUT_FAULTS) == []
        assert page.get_by_text("What to do next").bounding_box()["y"] < height


def test_a_crowded_report_is_whole_on_every_screen_and_in_the_dark(page, tmp_path):
    (out := tmp_path / "report.html").write_text(render(crowded()), encoding="utf-8")
    page.goto(out.as_uri())
    header = page.locator("header").inner_text()
    assert all(
        words in header for words in ("be told apart", "On the test data", "Forgetting", "0.0100 for the base model")
    )
    assert "+0.3000 to +0.5000" in page.locator("#scores").inner_text()
    assert page.locator("#answers td:first-child").all_inner_texts() == [f"Question {n}" for n in range(8)]
    rows = page.locator("#ranking tbody tr:visible")
    assert rows.count() < 20
    page.get_by_text("Show all 200 trials").click()
    assert rows.count() == 201
    page.evaluate("document.querySelectorAll('details').forEach((one) => one.open = true)")
    for width, height in SCREENS:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(LAYOUT_FAULTS) == []
        assert page.locator("#ranking thead").is_visible() == (width > 1000)

    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"(node) => getComputedStyle(node).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        for ink in (brightness("h1", "color"), brightness("svg text", "fill")):
            assert sign * (brightness("body", "backgroundColor") - ink) > 150


def test_a_new_user_finds_the_best_trial_and_a_remedy_in_mlflow(store, page, ui, tmp_path):
    from playwright.sync_api import expect

    stored = StoredSweep(NAME, Store(store))
    best, second = ranked(stored.trials, stored.objectives)

    def cell(row, column):
        return page.locator(f'[role=row][row-index="{row}"] [col-id*="{column}"]')

    def search(text, count):
        box = page.get_by_role("combobox", name="metrics.rmse")
        box.fill(text)
        box.press("Enter")
        expect(page.get_by_text(f"{count} matching run")).to_be_visible()

    link = next(line.split()[-1] for line in ui.stdout if NAME in line)
    assert listening([ui, *ui.children(recursive=True)]) == {(HOST, urlparse(link).port)}
    page.goto(link.partition("#")[0])
    page.get_by_role("button", name="Close", exact=True).click()  # MLflow's assistant
    page.get_by_role("link", name=NAME).first.click()
    expect(page.get_by_text(f"Trial {best.number} ").first).to_be_visible()
    assert link.endswith(page.get_by_role("link", name="Open the ranking").get_attribute("href"))
    adapter = page.get_by_role("link", name="Get the adapter").get_attribute("href")
    page.goto(link.partition("#")[0] + page.get_by_role("link", name="Read the report").get_attribute("href"))
    expect(page.frame_locator("iframe").get_by_text("What to do next")).to_be_visible()
    page.goto(link.partition("#")[0] + adapter)
    page.reload()  # only the address's fragment has changed, so the report is still selected
    expect(page.get_by_text("adapter_config.json").first).to_be_visible()
    page.goto(link)
    expect(cell(0, "trial.verdict")).to_contain_text("★ winner")
    expect(page.get_by_role("link", name=f"★ {best.number} eps=").first).to_be_visible()
    page.get_by_role("button", name="Override saved view").click()
    page.reload()
    expect(cell(0, "eval_loss")).to_contain_text(str(best.metrics["eval_loss"])[:6])
    expect(cell(0, "optimizer.lr")).to_have_text(str(best.params["optimizer.lr"]))
    expect(cell(2, "failure.mode")).to_have_text("nonfinite")
    page.get_by_role("columnheader", name="eval_loss", exact=True).last.click()
    expect(cell(0, "eval_loss")).to_contain_text(str(second.metrics["eval_loss"])[:6])

    page.locator("label:has(input[value=CHART])").click()
    charts = page.get_by_test_id("experiment-view-compare-runs-card")
    expect(charts).to_contain_text(["eval_loss", "train_loss", "memory_gib", "Parallel Coordinates"])
    expect(charts.first.locator(".scatterlayer .trace")).not_to_have_count(0)
    strokes = charts.first.locator(".scatterlayer .trace path").evaluate_all("all => all.map(one => one.outerHTML)")
    assert any("rgb(230, 0, 126)" in one for one in strokes) and not all("230, 0, 126" in one for one in strokes)
    assert charts.first.locator(".js-plotly-plot").evaluate("plot => plot.layout.yaxis.type") == "log"
    charts.last.scroll_into_view_if_needed()
    axes = page.locator(".parcoords .dimension")
    expect(axes).to_contain_text(["optimizer.eps", "optimizer.lr", "eval_loss"])
    expect(axes.last).to_contain_text(re.compile(r"\d\.\d"))
    page.locator("label:has(input[value=TABLE])").click()

    search("tags.hardware = 'another'", 0)
    search(f"tags.hardware = '{HARDWARE}' and tags.failure.mode = 'none'", 2)
    page.get_by_role("button", name="Views").click()
    page.get_by_text("Machines", exact=True).click()
    expect(cell(0, "`hardware`")).to_have_text(HARDWARE)
    expect(cell(0, "`hardware`")).to_be_in_viewport()
    expect(page.get_by_text("Group: ")).to_have_count(0)
    page.get_by_role("button", name="Machines").click()
    page.get_by_text("Failures", exact=True).click()
    expect(page.get_by_text("4 matching runs")).to_be_visible()
    expect(cell(0, "failure.remedy")).to_be_in_viewport(ratio=0.9)
    page.get_by_role("link", name=re.compile(r"\d eps=1e-08")).first.click()
    expect(page.get_by_text("Remedy: Raise optimizer.eps")).to_be_visible()
    assert_stops_quietly(ui, signal.SIGINT, tmp_path / "errors")


def test_sigterm_stops_the_ui_while_it_starts(ui, tmp_path):
    assert "Starting" in ui.stdout.readline()
    assert_stops_quietly(ui, signal.SIGTERM, tmp_path / "errors")


def test_the_server_does_not_outlive_a_killed_ui(ui):
    next(line for line in ui.stdout if "MLflow is at" in line)
    family = ui.children(recursive=True)
    ui.kill()
    assert family
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))


def test_the_ui_refuses_an_empty_store_and_a_port_in_use(store, tmp_path):
    assert "run a sweep first" in finesweep("ui", "--store", tmp_path, status=2).stderr
    with socket.create_server((HOST, 0)) as taken:
        assert "--port" in finesweep("ui", "--store", store, "--port", taken.getsockname()[1], status=2).stderr
