"""Summary, steps, memory and counters, on a job whose every figure is known."""

import csv
import io
import math
import uuid

import pytest

from tests.support.batches import MS, SECOND, Process, post_all, seal, training


@pytest.fixture(scope="module", params=["head", "sealed"])
def job(request, collector):
    run = f"job-{uuid.uuid4().hex}"
    post_all(collector, run, training(0, 6), training(1, 6), training(0, 2, role="reward"))
    if request.param == "sealed":
        seal(collector)
    return run


def test_summary_by_name(collector, job):
    rows = collector.rows(job, role="")
    totals = {name: (row["calls"], row["total_ns"], row["self_ns"]) for name, row in rows.items()}
    assert totals == {
        "step": (12, 120 * MS, 120 * MS),
        "Net.forward": (12, 60 * MS, 36 * MS - 12),
        "Linear.forward": (24, 24 * MS + 12, 24 * MS + 12),
        "Adam.step": (12, 24 * MS, 24 * MS),
    }
    assert list(rows) == ["step", "Net.forward", "Linear.forward", "Adam.step"]
    assert (rows["Linear.forward"]["min_ns"], rows["Linear.forward"]["max_ns"]) == (MS, MS + 1)


def test_summary_by_module_with_category_sort_and_limit(collector, job):
    rows = collector.rows(job, group_by="module", ranks=1)
    assert {path: row["total_ns"] for (path, _), row in rows.items()} == {
        "": 30 * MS,
        "a": 6 * MS,
        "b": 6 * MS + 6,
    }
    top = collector.get(f"/runs/{job}/summary", category="module", sort="calls", limit=1)
    assert ([row["name"] for row in top["rows"]], top["total"]) == (["Linear.forward"], 2)
    assert (top["step_count"], top["detailed_step_count"]) == (14, 14)


@pytest.mark.parametrize(
    ("filters", "calls"),
    [
        ({}, 14),
        ({"ranks": "1"}, 6),
        ({"ranks": "0, 4-99999999999"}, 8),
        ({"role": "reward"}, 2),
        ({"attempt": 0}, 14),
        ({"steps": "1-2"}, 5),
        ({"steps": "0,5"}, 5),
        ({"start": "17ms", "end": "0.027s"}, 3),
        ({"start": 19 * MS - 1, "end": 27 * MS + 1, "ranks": 1}, 2),
        ({"start": "18ms", "end": "18ms", "ranks": 1}, 1),
        ({"start": "-1s", "end": "10000us"}, 3),
        ({"last": "15ms"}, 4),
        ({"ranks": "7"}, 0),
        ({"attempt": 1}, 0),
        ({"role": "policy"}, 0),
        ({"steps": "6-9"}, 0),
        ({"start": "1h"}, 0),
    ],
)
def test_filters_select_the_same_spans_in_the_summary_and_the_trace(collector, job, filters, calls):
    assert collector.rows(job, **filters).get("Adam.step", {"calls": 0})["calls"] == calls
    assert sum(span["name"] == "Adam.step" for span in collector.spans(job, **filters)) == calls


@pytest.mark.parametrize("filters", [{"ranks": 9}, {"steps": 99}, {"start": "1h"}])
@pytest.mark.parametrize(
    ("route", "key"),
    [
        ("trace", "traceEvents"),
        ("summary", "rows"),
        ("steps", "steps"),
        ("counters", "series"),
        ("memory", "devices"),
        ("memory/curve", "devices"),
        ("memory/modules", "rows"),
    ],
)
def test_a_filter_that_matches_nothing_gives_an_empty_result(collector, job, route, key, filters):
    assert collector.get(f"/runs/{job}/{route}", **filters)[key] == []


def test_steps(collector, job):
    steps = collector.get(f"/runs/{job}/steps", steps="1-2", role="")["steps"]
    assert [(s["step"], s["rank"], s["start_ns"], s["dur_ns"]) for s in steps] == [
        (step, rank, step * 10 * MS, 10 * MS) for step in (1, 2) for rank in (0, 1)
    ]


def test_the_memory_peak_names_what_was_open(collector, job):
    (device,) = collector.get(f"/runs/{job}/memory", ranks=1)["devices"]
    assert (device["device"], device["source"], device["capacity_bytes"]) == (
        "cuda:0",
        "allocator",
        2**34,
    )
    assert (device["peak_bytes"], device["peak_reserved_bytes"]) == (2505, 3017)
    assert device["peak_time_ns"] == 55 * MS + 1
    stack = [(span["name"], span["module"]) for span in device["peak_stack"]]
    assert stack == [("step", None), ("train", None), ("Net.forward", ""), ("Linear.forward", "b")]


def test_the_memory_peak_of_a_window_ignores_readings_outside_it(collector, job):
    (device,) = collector.get(f"/runs/{job}/memory", ranks=1, start="20ms", end="23.5ms")["devices"]
    assert (device["peak_bytes"], device["peak_stack"][-1]["module"]) == (2102, "a")
    (device,) = collector.get(f"/runs/{job}/memory", ranks=1, steps=2)["devices"]
    assert (device["peak_bytes"], device["peak_stack"][1]["name"]) == (2502, "train")


def test_memory_by_module_includes_the_peaks_of_children(collector, job):
    rows = collector.get(f"/runs/{job}/memory/modules", ranks=1)["rows"]
    found = [(row["module"], row["kept_bytes"], row["peak_bytes"], row["calls"]) for row in rows]
    assert found == [("b", 400, 2505, 6), ("a", 100, 2105, 6), ("", 50, 2505, 6)]


def test_a_short_curve_has_every_reading(collector, job):
    (device,) = collector.get(f"/runs/{job}/memory/curve", ranks=1, steps=0)["devices"]
    assert [point["allocated_bytes"] for point in device["points"]] == [
        2000,
        2000,
        2100,
        2100,
        2500,
        2050,
    ]


def test_counters_by_time_and_step(collector, job):
    (series,) = collector.get(f"/runs/{job}/counters", name="loss", ranks=1, steps="1-2")["series"]
    points = [(point["step"], point["time_ns"], point["value"]) for point in series["points"]]
    assert points == [(1, 19 * MS, 1 / 2), (2, 29 * MS, 1 / 3)]
    assert collector.get(f"/runs/{job}/counters", name="other")["series"] == []


@pytest.mark.parametrize("interval", [MS, SECOND])
def test_thinned_curves_keep_every_spike(collector, run, interval):
    process, spikes = Process(), {137: 9000, 6501: 7000, 11_777: 8000}
    for index in range(12_000):
        level = spikes.get(index, 1000 + index % 7)
        process.span("work", index * interval, index * interval + 10, (1000, level))
        process.counter("norm", index * interval, math.nan if index == 138 else level)
        if index % 4000 == 3999:
            process.send(collector, run)
            seal(collector)
    (device,) = collector.get(f"/runs/{run}/memory/curve", points=40)["devices"]
    (series,) = collector.get(f"/runs/{run}/counters", points=40)["series"]
    for points, key in ((device["points"], "allocated_bytes"), (series["points"], "value")):
        assert 10 < len(points) <= 40
        assert {p["time_ns"] // interval: p[key] for p in points if (p[key] or 0) > 2000} == spikes
    assert [p["non_finite"] for p in series["points"] if p["value"] is None] == ["NaN"]


def test_a_long_silence_does_not_coarsen_the_curve(collector, run):
    process = Process()
    for index in range(11_000):
        process.span("work", index * 1000, index * 1000 + 10, (index, index))
    process.send(collector, run, at=3600 * SECOND)
    assert len(collector.get(f"/runs/{run}/memory/curve")["devices"][0]["points"]) > 300


def test_totals_pass_what_64_bits_hold(collector, run):
    for rank in range(80):
        Process(rank).span("train", 0, 2**57 - 1).send(collector, run)
        if rank == 70:
            seal(collector)
    assert collector.rows(run)["train"]["total_ns"] == 80 * (2**57 - 1)


def test_the_peak_may_be_in_a_span_that_never_ended(collector, run):
    Process().span("a", 0, 5, (10, 20)).begin("out of memory", 6, 99).send(collector, run)
    (device,) = collector.get(f"/runs/{run}/memory")["devices"]
    assert (device["peak_bytes"], device["peak_stack"][-1]["name"]) == (99, "out of memory")


def test_csv_keeps_names_as_text(collector, run):
    Process().span('=cmd("a,b")\n', 0, 5).send(collector, run)
    response = collector.http.get(f"/runs/{run}/summary?format=csv")
    (row,) = csv.DictReader(io.StringIO(response.text))
    assert (row["name"], row["total_ns"]) == ('\'=cmd("a,b")\n', "5")
