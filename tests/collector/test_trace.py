import json
import math
import random

import pytest

from tests.support.batches import EPOCH, MS, SECOND, Process, post_all, seal, training

DEPTHS = "select name, depth, count(*) as n from slice group by 1, 2 order by 1, 2"


@pytest.mark.parametrize(
    "filters", [{}, {"start": "22.5ms", "end": "44.5ms"}, {"last": "7ms"}, {"max_spans": 31}]
)
def test_perfetto_loads_a_live_run_and_any_window_of_it(collector, run, perfetto, filters):
    ranks = [training(rank, 6) for rank in (10, 2)]
    post_all(collector, run, ranks[0])
    seal(collector)
    post_all(collector, run, ranks[1])
    tracks = "select distinct name from counter_track order by 1"
    report = perfetto(collector, run, DEPTHS, tracks, **filters)
    assert report["processes"] == ["rank 02", "rank 10"]
    depths = {(row["name"], row["depth"]) for row in report["queries"][0]}
    assert {("train", 0), ("step", 0), ("Net.forward", 1)} <= depths
    assert depths <= {
        ("train", 0),
        ("step", 0),
        ("Net.forward", 1),
        ("Adam.step", 1),
        ("Linear.forward", 2),
    }
    names = [row["name"] for row in report["queries"][1]]
    assert names == ["loss value", "memory cuda:0 allocated", "memory cuda:0 reserved"]


def test_times_are_exact_and_count_from_the_earliest_event(collector, run, perfetto):
    process, first, shuffle = Process(), 40 * 86_400 * SECOND + 1, random.Random(0)
    process.now = first
    for _ in range(2000):  # Back to back, so that any rounding makes them overlap.
        process.span("tick", process.now, process.now + shuffle.randrange(1, 5000))
    process.send(collector, run)
    assert collector.get(f"/runs/{run}/trace")["baseTimeNanoseconds"] == EPOCH + first
    query = "select min(ts) as first, sum(dur) as total, max(depth) as depth from slice"
    (row,) = perfetto(collector, run, query)["queries"][0]
    assert row == {"first": 0, "total": process.now - first, "depth": 0}


def test_a_trace_too_long_for_nanoseconds_loses_no_span(collector, run, perfetto):
    process, shuffle = Process(started=-EPOCH).span("at zero", -EPOCH, -EPOCH + 1), random.Random(0)
    process.now = 0
    for _ in range(2000):
        process.span("tick", process.now, process.now + shuffle.randrange(1, 5000))
    process.send(collector, run)
    assert perfetto(collector, run)["slices"] == 2001
    assert collector.get(f"/runs/{run}/trace")["otherData"]["resolution_ns"] == 1000


def test_a_users_own_step_arg_is_not_doubled(collector, run):
    Process().span("a", 0, 1, args={"step": "mine"}).send(collector, run)
    assert collector.http.get(f"/runs/{run}/trace").text.count('"step"') == 1


def test_an_open_span_runs_until_its_process_was_last_heard(collector, run):
    process = Process().begin("stuck", MS, args={"peer": 3})
    process.send(collector, run, at=2 * MS)
    process.send(collector, run, at=9 * MS)
    Process(1).send(collector, run, at=SECOND)
    (span,) = collector.spans(run)
    assert (span["dur"], span["args"]) == (8000, {"unfinished": True, "step": 0, "peer": 3})
    assert collector.get(f"/runs/{run}")["span_count"] == 0


def test_identical_spans_keep_their_nesting(collector, run, perfetto):
    Process().begin("outer", 0).span("inner", 0, MS).end(MS).send(collector, run)
    rows = perfetto(collector, run, DEPTHS)["queries"][0]
    assert [(row["name"], row["depth"]) for row in rows] == [("inner", 1), ("outer", 0)]


def test_awkward_text_and_values_load(collector, run, perfetto):
    process = Process(role="C:\\", host="h\\")
    args = {"path\\": ["C:\\", {"quote": '"\\'}], "loss": math.nan, "big": 2**70}
    process.span("naïve 層 \\", 0, 10, module='a"b\\', category="\\", args=args)
    for index, value in enumerate([math.nan, math.inf, -math.inf, 1e300, 2.0**63, -0.5, 5e-324]):
        process.counter("x\\", index, value)
    process.send(collector, run)
    queries = ("select name from slice order by name", "select value from counter order by ts")
    slices, samples = perfetto(collector, run, *queries)["queries"]
    assert slices[0]["name"].startswith("naïve 層 \\")
    assert [row["name"].split(" = ")[1] for row in slices[1:]] == ["-Infinity", "Infinity", "NaN"]
    assert [row["value"] for row in samples[:3]] == [1e300, 2.0**63, -0.5]


def test_max_spans_keeps_the_outermost_and_longest_and_says_so(collector, run):
    process = Process().span("short root", 0, 1, (5, 5)).begin("root", 10, 5)
    for index, length in enumerate([20, 90, 30, 30, 30]):
        start = 100 * (index + 1)
        process.begin(f"child {length}", start, 5).span("leaf", start, start + 5, (5, 700 - index))
        process.end(start + length, 5)
    process.end(1000, 5).send(collector, run)
    trace = collector.get(f"/runs/{run}/trace", max_spans=5)
    kept = sorted(event["name"] for event in trace["traceEvents"] if event["ph"] == "X")
    assert kept == ["child 30", "child 30", "child 90", "root", "short root"]
    assert trace["otherData"]["omitted_spans"] == 7
    assert "7 of 12 spans were left out" in trace["otherData"]["note"]
    assert max(e["args"]["allocated"] for e in trace["traceEvents"] if e["ph"] == "C") == 700
    assert len(collector.spans(run, max_spans=0)) == 12


@pytest.mark.parametrize(
    ("accepted", "used"), [("gzip, br", "gzip"), ("gzip;q=0", None), ("", None)]
)
def test_the_trace_streams_and_is_gzipped_when_accepted(collector, run, accepted, used):
    post_all(collector, run, training(0, 2))
    response = collector.http.get(f"/runs/{run}/trace", headers={"Accept-Encoding": accepted})
    assert response.headers.get("content-encoding") == used
    assert response.headers["transfer-encoding"] == "chunked"
    assert len(json.loads(response.content)["traceEvents"]) > 10


def test_attempts_and_roles_are_processes_of_their_own(collector, run):
    for fields in ({}, {"restart_count": 1}, {"role": "reward"}):
        Process(pid=7, **fields).span("a", 0, 5).send(collector, run)
    names = [e["args"]["name"] for e in collector.events(run) if e["name"] == "process_name"]
    assert names == ["rank 0 attempt 0", "rank 0 attempt 1", "reward rank 0 attempt 0"]
