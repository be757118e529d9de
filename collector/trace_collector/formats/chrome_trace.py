"""Writes Chrome trace JSON that Perfetto loads without loss. `docs/formats.md` gives the rules.

Events are assembled column by column in Arrow, so no Python code runs for each span. Every
method returns events that each begin with a comma, to follow the opening event.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trace_collector.model.tables import Ints, codes, values

_FRACTIONS = pa.array([f".{fraction:03d}" for fraction in range(1000)])
_NOTES_TID = 2**31 - 1


@dataclass(frozen=True)
class Process:
    stream: int
    name: str
    label: str
    process_memory: frozenset[str]  # Devices whose readings are resident sizes.


class TraceWriter:
    def __init__(self, processes: Sequence[Process], base_ns: int) -> None:
        self._processes = processes
        self._base_ns = base_ns
        # Real pids collide across hosts, so processes are numbered from 1.
        self._pids = np.zeros(max((p.stream for p in processes), default=0) + 1, np.int64)
        self._pids[[process.stream for process in processes]] = np.arange(len(processes)) + 1
        self._resident = frozenset().union(*(process.process_memory for process in processes))
        self._named_threads: set[tuple[int, int]] = set()

    def opening(self, fields: Mapping[str, Any]) -> bytes:
        head = orjson.dumps({"baseTimeNanoseconds": self._base_ns, **fields})
        events = b"".join(
            _metadata(kind, pid, 0, args)
            for pid, process in enumerate(self._processes, 1)
            for kind, args in (
                ("process_name", {"name": process.name}),
                ("process_labels", {"labels": process.label}),
                ("process_sort_index", {"sort_index": pid}),
            )
        )
        return head[:-1] + b',"traceEvents":[' + events[1:]

    def closing(self) -> bytes:
        return b"\n]}\n"

    def spans(self, spans: pa.Table) -> bytes:
        """Identical spans nest in the order written, so a parent must come before its child."""
        pids, tids = self._pids[values(spans, "stream")], values(spans, "lane").astype(np.int64) + 1
        threads, first_rows, thread_of = _distinct(pids, tids)
        ids = [f',"pid":{pid},"tid":{tid},"ts":' for pid, tid in threads]
        (name, names), (category, categories), (module, modules) = (
            codes(spans, column) for column in ("name", "category", "module")
        )
        names, categories, modules = names.to_pylist(), categories.to_pylist(), modules.to_pylist()
        sites, _, site_of = _distinct(name, category, module)
        heads = [
            f',\n{{"ph":"X","name":{_quoted(names[n])},"cat":{_quoted(categories[c])}'
            for n, c, _ in sites
        ]
        kinds, _, kind_of = _distinct(
            module, values(spans, "step") >= 0, values(spans, "unfinished")
        )
        # `step` is left open, to be followed by its number.
        fixed_args = [
            ",".join(
                [f'"module":{_quoted(modules[m])}'] * (m >= 0)
                + ['"unfinished":true'] * unfinished
                + ['"step":'] * has_step
            )
            if m >= 0 or has_step or unfinished
            else ""
            for m, has_step, unfinished in kinds
        ]
        has_fixed = np.array([bool(text) for text in fixed_args])[kind_of]
        steps, _, step_of = _distinct(values(spans, "step"))
        return self._thread_names(spans, threads, first_rows) + _joined(
            _pick(heads, site_of),
            _pick(ids, thread_of),
            *_microseconds(values(spans, "start_ns") - self._base_ns),
            ',"dur":',
            *_microseconds(values(spans, "dur_ns")),
            _pick([f',"args":{{{text}' for text in fixed_args], kind_of),
            _pick([str(step) if step >= 0 else "" for (step,) in steps], step_of),
            _own_args(spans, has_fixed),
        )

    def memory(self, readings: pa.Table) -> bytes:
        device, names = codes(readings, "device")
        parts = []
        for index, name in enumerate(names.to_pylist()):
            rows = readings if len(names) == 1 else readings.filter(device == index)
            allocated, track = _digits(values(rows, "allocated")), _quoted(f"memory {name}")
            if name in self._resident:
                args = [',"args":{"resident":', allocated]
            else:
                reserved = _digits(values(rows, "reserved"))
                args = [',"args":{"allocated":', allocated, ',"reserved":', reserved]
            pids, _, pid_of = _distinct(self._pids[values(rows, "stream")])
            heads = [f',\n{{"ph":"C","name":{track},"pid":{pid},"tid":0,"ts":' for (pid,) in pids]
            times = _microseconds(values(rows, "time_ns") - self._base_ns)
            parts.append(_joined(_pick(heads, pid_of), *times, *args, "}}"))
        return b"".join(parts)

    def counters(self, counters: pa.Table) -> bytes:
        finite = np.isfinite(values(counters, "value"))
        odd = counters.filter(~finite).select(["stream", "name", "time_ns", "value"]).to_pylist()
        counters = counters.filter(finite)
        name, names = codes(counters, "name")
        names = names.to_pylist()
        tracks, _, track_of = _distinct(name, self._pids[values(counters, "stream")])
        heads = [
            f',\n{{"ph":"C","name":{_quoted(names[n])},"pid":{pid},"tid":0,"ts":'
            for n, pid in tracks
        ]
        samples = _joined(
            _pick(heads, track_of),
            *_microseconds(values(counters, "time_ns") - self._base_ns),
            ',"args":{"value":',
            counters["value"].combine_chunks().cast(pa.string()),
            "}}",
        )
        # A NaN in a counter hangs Perfetto's importer, so it becomes a mark instead.
        return samples + b"".join(
            self.note(row["stream"], f"{row['name']} = {spelled(row['value'])}", row["time_ns"])
            for row in odd
        )

    def note(self, stream: int, text: str, start_ns: int, dur_ns: int | None = None) -> bytes:
        """Return a mark, or a span if it has a duration, on the process's track of notes."""
        pid = int(self._pids[stream])
        shape = '"ph":"i","s":"t"' if dur_ns is None else f'"ph":"X","dur":{_decimal(dur_ns)}'
        event = (
            f',\n{{{shape},"name":{_quoted(text)},"cat":"note","pid":{pid},"tid":{_NOTES_TID},'
            f'"ts":{_decimal(start_ns - self._base_ns)},"args":{{}}}}'
        )
        return self._thread_name(pid, _NOTES_TID, "notes") + event.encode()

    def _thread_names(self, spans: pa.Table, threads: list[list[int]], rows: Ints) -> bytes:
        names = spans["lane_name"].take(rows).cast(pa.string()).to_pylist()
        return b"".join(
            self._thread_name(pid, tid, name)
            for (pid, tid), name in zip(threads, names, strict=True)
        )

    def _thread_name(self, pid: int, tid: int, name: str) -> bytes:
        if (pid, tid) in self._named_threads:
            return b""
        self._named_threads.add((pid, tid))
        return _metadata("thread_name", pid, tid, {"name": name}) + _metadata(
            "thread_sort_index", pid, tid, {"sort_index": tid}
        )


def _metadata(kind: str, pid: int, tid: int, args: dict[str, Any]) -> bytes:
    event = {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": _loadable(args)}
    return b",\n" + orjson.dumps(event)


def _loadable(value: Any) -> Any:
    """Perfetto up to v52 fails the whole load on a string that ends in a backslash."""
    if isinstance(value, dict):
        return {_loadable(key): _loadable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_loadable(item) for item in value]
    return f"{value} " if isinstance(value, str) and value.endswith("\\") else value


def _quoted(text: str) -> str:
    return orjson.dumps(_loadable(text)).decode()


def _own_args(spans: pa.Table, follows_others: Any) -> pa.Array:
    """Return the rest of each event: the inside of its stored args, and the closing braces."""
    index, texts = codes(spans, "args")
    if pc.any(pc.match_substring(texts, '\\\\"')).as_py():
        fixed = (orjson.dumps(_loadable(orjson.loads(text))).decode() for text in texts.to_pylist())
        texts = pa.array(fixed, pa.string())
    insides = pc.utf8_slice_codeunits(texts, 1)
    endings = [pc.binary_join_element_wise(lead, insides, "}", "") for lead in ("", ",")]
    choice = np.where(index < 0, 2 * len(texts), index + follows_others * len(texts))
    return pa.concat_arrays([*endings, pa.array(["}}"])]).take(choice)


def _distinct(*columns: Any) -> tuple[list[list[int]], Ints, Ints]:
    """Return the distinct combinations, a row that has each, and each row's combination."""
    which = np.zeros(len(columns[0]), np.int64)
    count = 0
    for column in columns:
        column = column.astype(np.int64)
        if len(column) and int(column.max()) - int(column.min()) >= 2**31:
            column = pa.array(column).dictionary_encode().indices.to_numpy()
        encoded = pa.array((which << 32) + column).dictionary_encode()
        which, count = encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)
    rows = np.zeros(count, np.int64)
    rows[which] = np.arange(len(which))
    return np.stack([column[rows] for column in columns], 1).astype(np.int64).tolist(), rows, which


def _pick(texts: list[str], indices: Ints) -> pa.Array:
    return pa.array(texts, pa.string()).take(indices)


def _digits(numbers: Ints) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def _microseconds(nanoseconds: Ints) -> tuple[pa.Array, pa.Array]:
    whole = nanoseconds // 1000
    return _digits(whole), _FRACTIONS.take(nanoseconds - whole * 1000)


def _decimal(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}"


def spelled(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _joined(*pieces: pa.Array | str) -> bytes:
    if not len(pieces[0]):
        return b""
    events = pc.binary_join_element_wise(*pieces, "")
    _, offsets, data = events.buffers()
    return bytes(memoryview(data)[: np.frombuffer(offsets, np.int32)[len(events)]])
