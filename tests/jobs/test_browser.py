"""From the demo's link to Perfetto, in Chromium."""

import json
import re
import sys
from pathlib import Path

from playwright.sync_api import expect

from tests.support.batches import post_all, training
from tests.support.browser import browser_page, first_column, open_in_perfetto, perfetto_ui
from tests.support.collector import Collector
from tests.support.programs import announced_runs
from tests.support.proxy import Forwarder, respond, serving

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demos_link_shows_both_ranks_modules_and_memory(programs, tmp_path):
    demo = [sys.executable, DEMO, "--folder", tmp_path / "demo"]
    with perfetto_ui() as ui:
        try:
            done = programs.run(demo, TRACE_COLLECTOR_URL=None, TRACE_PERFETTO_URL=ui)
            link, window = re.findall(r"http\S+/open\S*", done.stdout)
            assert "1. straggler: rank 1, forward, blocks.2.linear1, costs" in done.stdout
            assert window.startswith(f"{link}?start=")
            assert announced_runs(done.stderr) == [link.split("/")[-2]]
            with browser_page(link, ui) as page:
                page.goto(link)
                perfetto = open_in_perfetto(page, "rank 1")
                nested = """select distinct process_name || ' ' || name from thread_slice
                    where name like 'Linear.%' and depth = 3 order by 1"""
                assert first_column(perfetto, nested) == [
                    f"rank {rank} Linear.{side}"
                    for rank in (0, 1)
                    for side in ("backward", "forward")
                ]
                tracks = "select name from process_counter_track where name like 'memory%'"
                assert first_column(perfetto, tracks) == ["memory cpu resident"] * 2
                errors = "select name from stats where value > 0 and severity != 'info'"
                assert first_column(perfetto, errors) == []
        finally:
            programs.run([*demo, "--stop"])


def test_a_token_filters_and_a_path_prefix(tmp_path):
    database, log = f"sqlite:///{tmp_path}/traces.db", tmp_path / "log"
    with (
        perfetto_ui() as ui,
        Collector(database, log, "--perfetto-url", ui, token="sesame") as collector,
        serving(Forwarder(collector.port, prefix="/traces")) as port,
        browser_page(ui, base := f"http://127.0.0.1:{port}/traces") as page,
    ):
        post_all(collector, "job", training(0, 4), training(1, 4))
        page.goto(f"{base}/runs/job/open?ranks=1&steps=2&note=<img src=x>")
        expect(page.locator("#filters")).to_have_text("ranks 1 · steps 2 · note <img src=x>")
        page.get_by_label("token").fill("wrong")
        page.get_by_role("button", name="Open in Perfetto").click()
        expect(page.get_by_role("status")).to_contain_text("the token is wrong")
        page.get_by_label("token").fill("sesame")
        perfetto = open_in_perfetto(page, "rank 1")
        assert first_column(perfetto, "select count(*) from slice") == ["5"]

        page.goto(f"{base}/runs/job/open?max_spans=3")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert json.loads(Path(download.value.path()).read_text())["otherData"]["span_count"] == 3
        expect(page.get_by_role("status")).to_contain_text(
            "39 inner and shorter ones were left out"
        )


def test_a_page_of_another_origin_can_neither_read_nor_write(sink, run):
    attempt = """async ([url, run]) => {
        await fetch(`${url}/runs/${run}/events`, {method: "POST", body: "[]", mode: "no-cors"});
        return fetch(`${url}/runs`).then(() => "read", () => "blocked");
    }"""
    with (
        serving(
            lambda handler, _: respond(handler, 200, b"<p>", {"Content-Type": "text/html"})
        ) as port,
        browser_page(sink.url, other := f"http://127.0.0.1:{port}") as page,
    ):
        page.goto(other)
        assert page.evaluate(attempt, [sink.url, run]) == "blocked"
    assert not sink.has_run(run)
