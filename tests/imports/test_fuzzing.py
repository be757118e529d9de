"""Whatever a file holds, a reader gives records or names the cause, and loses no sound event."""

import contextlib
import io
import json
import pickle
from decimal import ROUND_HALF_EVEN, Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.imports.test_readers import ASCEND
from tests.support.profiles import profile
from trace_collector.errors import CollectorError
from trace_collector.formats.files import numbers
from trace_collector.formats.files.chrome_json import ChromeJson
from trace_collector.formats.files.problems import Problems
from trace_collector.imports.job import Job
from trace_collector.imports.packing import Packer
from trace_collector.imports.readers import any_file
from trace_collector.imports.source import Source

SEGMENT = {"total_size": 9, "blocks": [{"size": 4, "state": "active_allocated"}]}
ENTRY = {"action": "alloc", "size": 4, "time_us": 7, "frames": [{"filename": "a.py", "line": 1}]}
SAMPLES = {
    "kineto": json.dumps(profile(0, steps=[1])).encode(),
    "log": (Path(__file__).with_name("oddities") / "log_trace_launcher_prefix.txt").read_bytes(),
    "snapshot": pickle.dumps({"segments": [SEGMENT], "device_traces": [[ENTRY]]}),
    **{name: text.encode() for name, text in ASCEND.items()},
}
SPLINTERS = [*(bytes([c]) for c in b'"\\{}[],:;\n\0\xff-.9'), b"", b"1e999", b"null", b"9" * 20]
ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 2**31, 2**63, -(2**70), 1e300, 0.5, "", "7", "\0", [], [[1], "x"], {}]
)


def read(data):
    problems = Problems()
    with contextlib.suppress(CollectorError):
        recording = any_file.read(
            [Source("", io.BytesIO(data), problems)], problems, is_folder=False
        )
        packer = Packer(Job("run", ""), recording, problems)
        stored = sum(block.span_count for block in packer.blocks(0))
        assert stored == sum(stream.span_count for stream in packer.streams)
        json.dumps([stream.details for stream in packer.streams], allow_nan=False)


def names_in(text, chunk_bytes):
    chunks = (text[at : at + chunk_bytes] for at in range(0, len(text), chunk_bytes))
    problems = Problems()
    events = [event for piece in ChromeJson(chunks, problems).in_object() for event in piece]
    return [event.name for event in events], +problems


@pytest.mark.parametrize("sample", SAMPLES)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(SPLINTERS))))
@settings(max_examples=60)
def test_damaged_bytes(sample, edits):
    data = SAMPLES[sample]
    for place, length, splinter in edits:
        at = int(place * len(data))
        data = data[:at] + splinter + data[at + length :]
    read(data)


@given(st.data())
@settings(max_examples=120)
def test_odd_values_in_a_profile(data):
    trace = profile(0, steps=[1])
    holders = [trace, *trace["deviceProperties"], *trace["traceEvents"]]
    holders += [event["args"] for event in trace["traceEvents"] if event.get("args")]
    for index in data.draw(st.lists(st.integers(0, len(holders) - 1), min_size=1, max_size=12)):
        holders[index][data.draw(st.sampled_from(list(holders[index])))] = data.draw(ODD_VALUES)
    read(json.dumps(trace).encode())


@given(
    st.lists(st.text(st.sampled_from('a"\\{}[],: \né') | st.characters(codec="utf-8"))),
    st.integers(1, 300),
    st.sampled_from([None, 1]),
)
def test_valid_json_needs_no_repair_wherever_it_is_cut_into_chunks(names, chunk_bytes, indent):
    events = [{"ph": "X", "name": name, "args": {"a": [{"b": name}, {"c": 1}]}} for name in names]
    text = json.dumps({"traceEvents": events}, indent=indent, ensure_ascii=False).encode()
    assert names_in(text, chunk_bytes) == (names, {})


@given(st.integers(20, 400), st.integers(1, 100))
def test_a_cut_file_keeps_every_whole_event(length, chunk_bytes):
    events = [{"ph": "X", "name": f"n{n}", "ts": n} for n in range(20)]
    text = json.dumps({"traceEvents": events}).encode()[:length]
    names, problems = names_in(text, chunk_bytes)
    assert names == [f"n{n}" for n in range(text.count(b"}"))] and problems


@given(st.lists(st.decimals(-(10**15), 4 * 10**15, places=3)), st.sampled_from(["{:f}", '"{:e}"']))
def test_microseconds_become_exact_nanoseconds(times, spelling):
    texts = pa.array([spelling.format(time) for time in times], pa.string())
    exact = [int((time * Decimal(1000)).to_integral(ROUND_HALF_EVEN)) for time in times]
    assert numbers.nanoseconds(texts).tolist() == exact
