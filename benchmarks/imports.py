"""Importing, beside the TensorBoard plugin, HolisticTraceAnalysis and `json.load`."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import long_trace
from benchmarks.report import figure, heading
from tests.support.batches import training
from tests.support.collector import Collector
from tests.support.needs import CORPUS, HOW_TO_GET_CORPUS

RESNET = CORPUS / "resnet50-v100/worker0.1623143089861.pt.trace.json.gz"
# Python frames, modules and allocations: many small events, which is the harder case.
QWEN = CORPUS / "h100-stacks-memory/Qwen_Qwen1.5-0.5B-Chat__1016005.json.gz"
PEERS = {
    "plugin": "torch-tb-profiler",
    "holistic": "HolisticTraceAnalysis",
    "json_load": "json.load",
}
ROUNDS, SIZES = 5, (250 * 10**6, 2000 * 10**6)
VIEWS = (
    *(
        "",
        "/overview",
        "/operators",
        "/operators?group_by=shape",
        "/operators/stacks?name=aten::mm",
    ),
    *(
        "/kernels",
        "/kernels?group_by=operator",
        "/distributed",
        "/modules",
        "/tree",
        "/tree?node=5000",
    ),
    *(
        "/memory",
        "/memory/curve",
        "/memory/operators",
        "/memory/events",
        "/memory/events?sort=bytes",
    ),
    *(
        "/summary",
        "/steps",
        "/diagnosis",
        "/counters",
        "/operators?steps=50-150",
        "/trace?steps=100",
    ),
)
DIFF = "/diff?base=long&other=long&base_steps=10-100&other_steps=101-200"


def processes(collector: Collector) -> list[psutil.Process]:
    main = psutil.Process(collector.process.pid)
    return [main, *main.children()]


def cpu_seconds(collector: Collector) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes(collector))


def wait_until_idle(collector: Collector) -> None:
    before = -1.0
    while (now := cpu_seconds(collector)) - before > 0.02:
        before = now
        time.sleep(0.3)


def upload(collector: Collector, run: str, path: Path) -> dict:
    with path.open("rb") as file:
        return collector.post(f"/runs/{run}/imports", content=file, timeout=3600)


def peer_seconds(peer: str, path: Path) -> float | None:
    script = Path(__file__).with_name("import_peers.py")
    command = [os.environ.get("PEERS_PYTHON", sys.executable), script, peer, path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if done.returncode else float(done.stdout.split()[-1])


def first_overview(folder: Path, path: Path, peers: list[str]) -> None:
    """Each round has a collector that has never imported, as each peer has a fresh process."""
    heading(f"From {path.parent.name} to its first overview (CPU seconds; median of {ROUNDS})")
    ours, theirs = [], {peer: [] for peer in peers}
    for round_ in range(ROUNDS):
        with Collector(f"sqlite:///{folder}/{path.stem}{round_}.db", folder / "log") as collector:
            wait_until_idle(collector)
            before = cpu_seconds(collector)
            upload(collector, "first", path)
            assert collector.get("/runs/first/overview")["mean_step_ns"]
            ours.append(cpu_seconds(collector) - before)
        for peer, seconds in theirs.items():
            seconds.append(peer_seconds(peer, path))
    figure("this collector, storing all of it", f"{statistics.median(ours):.2f} s")
    for peer, seconds in theirs.items():
        if None in seconds:
            figure(PEERS[peer], "cannot read it, or is not installed")
            continue
        ratio = statistics.median(seconds) / statistics.median(ours)
        target = "3 times, aiming for 5" if peer == "plugin" else ""
        value = f"{statistics.median(seconds):.2f} s, {ratio:.1f} times as long"
        figure(PEERS[peer], value, target, ratio >= 3)


def beside_live_ingest(
    collector: Collector, run: str, seconds: float, path: Path | None
) -> tuple[float, int, list[float]]:
    """Return the time taken, the most memory in use, and the times of a live job's batches."""
    latencies, peak, started = [], 0, time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        work = (
            pool.submit(upload, collector, run, path) if path else pool.submit(time.sleep, seconds)
        )
        while not work.done():
            body = training(len(latencies) % 8, 20, steps_per_batch=20).batches[0]
            sent = time.monotonic()
            collector.post(f"/runs/live-{run}-{len(latencies) // 100}/batches", content=body)
            latencies.append(time.monotonic() - sent)
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(peak_bytes, processes(collector))))
            time.sleep(0.05)
        work.result()
    return time.monotonic() - started, peak, sorted(latencies)


def peak_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    return int(process.memory_info().rss)


def long_import(folder: Path, source: Path) -> None:
    heading(f"{source.parent.name}, repeated (wall time)")
    path, rates = folder / "long.json", []
    with Collector(f"sqlite:///{folder}/long-{source.stem}.db", folder / "log") as collector:
        wait_until_idle(collector)
        idle = beside_live_ingest(collector, "idle", 10, None)[2]
        for size, run in zip(SIZES, ("short", "long"), strict=True):
            long_trace.write(source, path, size)
            os.sync()
            seconds, peak, latencies = beside_live_ingest(collector, run, 0, path)
            rates.append(seconds / path.stat().st_size)
            spans = collector.get(f"/runs/{run}")["span_count"]
            figure(f"{size / 1e9} GB, {spans:,} spans", f"{seconds:.1f} s")
        path.unlink()
        figure(
            "time for each byte, against the short one",
            f"{rates[1] / rates[0]:.2f} times",
            "linear",
            rates[1] < 1.25 * rates[0],
        )
        figure("peak memory of both processes", f"{peak / 1e6:,.0f} MB", "1,000", peak < 1e9)
        for label, times in (("live batches, idle", idle), ("live batches, meanwhile", latencies)):
            shown = (1000 * times[round(share * (len(times) - 1))] for share in (0.5, 0.99, 1))
            figure(f"{label}: median, 99 %, worst", "{:.0f}, {:.0f}, {:.0f} ms".format(*shown))
        collector.stop()
        collector.start()
        wait_until_idle(collector)
        for route in (*(f"/runs/long{view}" for view in VIEWS), DIFF, f"{DIFF}&node=0-1"):
            started = time.monotonic()
            collector.http.get(route).raise_for_status()
            seconds = time.monotonic() - started
            figure(route.replace(DIFF, "/diff"), f"{seconds:.2f} s", "1 s", seconds < 1)


def main() -> None:
    if not RESNET.exists():
        print(f"  skipped: {HOW_TO_GET_CORPUS}")
        return
    with tempfile.TemporaryDirectory() as name:
        first_overview(Path(name), RESNET, list(PEERS))
        first_overview(
            Path(name), CORPUS / "nccl-collective-args/nccl_data.json.gz", ["holistic", "json_load"]
        )
        for source in (RESNET, QWEN):
            long_import(Path(name), source)
