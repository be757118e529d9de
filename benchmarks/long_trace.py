"""Makes a trace of any size by repeating a real one, later in time and with fresh ids."""

import gzip
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np

_IDS = "External id|external id|correlation|Python id|Python parent id|Ev Idx|id"
_MOVED = re.compile(rf'("ts": |"(?:{_IDS})": |ProfilerStep#)([0-9]+)')


def write(source: Path, target: Path, size: int) -> None:
    trace = json.loads(gzip.decompress(source.read_bytes()), parse_float=Decimal)
    events = trace.pop("traceEvents")
    repeated = [
        event for event in events if event["ph"] != "M" and event["name"] != "Record Window End"
    ]
    spans = [event for event in repeated if event["ph"] == "X"]
    period = int(max(e["ts"] + e["dur"] for e in spans) - min(e["ts"] for e in spans)) + 1
    step_count = len({e["name"] for e in spans if e["name"].startswith("ProfilerStep#")})
    text = ",\n".join(json.dumps(event, default=float) for event in repeated).replace("%", "%%")
    found = _MOVED.findall(text)
    numbers = np.array([int(number) for _, number in found])
    strides = {'"ts": ': period, "ProfilerStep#": step_count}
    stride = np.array([strides.get(key, 10**7 * (number != "0")) for key, number in found])
    template = _MOVED.sub(r"\1%d", text)
    with target.open("w") as file:
        file.write(json.dumps(trace, default=float)[:-1] + ', "traceEvents": [\n')
        for copy in range(size // len(text) + 1):
            file.write(template % tuple((numbers + copy * stride).tolist()) + ",\n")
        file.write(
            ",\n".join(json.dumps(e, default=float) for e in events if e["ph"] == "M") + "]}"
        )
