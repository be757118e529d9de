"""A small GPU profile in Kineto's format, whose figures can be worked out on paper.

Each step lasts 1,000 µs:

    host      0 loader 100 | 120 linear(addmm) 290 | 310 relu 350 | 600 all_reduce 620 | 860 SGD 960
    autograd  500 AddmmBackward0 600
    device    250 gemm 450 | 450 relu 500 | 650 NCCL 850
"""

import itertools
import json

BASE_NS = 1_790_000_000 * 10**9
GEMM, RELU, NCCL = "ampere_fp16_s16816gemm", "relu_kernel", "ncclDevKernel_AllReduce_Sum_f32"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_ids = itertools.count(1)


def profile(rank=None, steps=(3, 4), start_us=0, **changes):
    """`late_us` delays the rank's entry into NCCL, and `relu_us` is that kernel's length."""
    events = []
    for index, step in enumerate(steps):
        for event in _step(step, **changes):
            events.append(event | {"ts": event["ts"] + start_us + 1000 * index})
    gpu = {"id": 0, "name": "A100", "totalGlobalMem": 2**20, "computeMajor": 8, "computeMinor": 0}
    fields = {"deviceProperties": [gpu], "baseTimeNanoseconds": BASE_NS, "traceEvents": events}
    return fields if rank is None else {"distributedInfo": {"rank": rank}} | fields


def save(path, trace):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(trace, indent=1))
    return path


def _step(step, late_us=0, relu_us=50, gemm=GEMM, relu="aten::relu", held=0):
    yield _span("user_annotation", f"ProfilerStep#{step}", 0, 1000)
    yield _span("user_annotation", LOADER, 0, 100)
    yield _span("python_function", "train.py(9): main", 100, 990)
    yield _span("python_function", "nn.Module: Net_0", 101, 400, {"Python module id": 0})
    yield _span("python_function", "model.py(5): forward", 105, 395)
    yield _span("python_function", "nn.Module: Linear_0", 110, 300, {"Python module id": 0})
    yield _span("cpu_op", "aten::linear", 120, 290, {"Input Dims": [[32, 64], [16, 64]]})
    yield from _launching("aten::addmm", (130, 280), (200, 220), gemm, (250, 450), 2, 50)
    yield from _launching(relu, (310, 350), (320, 330), RELU, (450, 450 + relu_us), 0.5, 100)
    yield _memory(135, 4096, held + 4096)
    yield _span("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 500, 600, tid=2)
    yield from _flow("fwdbwd", {"ts": 130}, {"ts": 500, "tid": 2})
    *call, kernel, start, end = _launching(
        "nccl:all_reduce", (600, 620), (605, 615), NCCL, (650 + late_us, 850), 0.1, 10
    )
    call[0]["cat"] = "user_annotation"
    call[0]["args"] |= {"Input Dims": [[1024]], "Input type": ["float"]}
    yield from (*call, kernel, start, end)
    yield _span("user_annotation", "Optimizer.step#SGD.step", 860, 960)
    yield _span("cpu_op", "aten::add_", 870, 900, {"Input Dims": [[step]]})
    yield _memory(880, -4096, held)


def _span(category, name, start, end, args=(), pid=7, tid=1):
    timed = {"ts": start, "dur": end - start, "args": dict(args)}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **timed}


def _launching(operator, called, launched, kernel, ran, blocks, occupancy):
    ids = {"External id": next(_ids), "correlation": next(_ids)}
    launch = {"device": 0, "grid": [4, 1, 1], "block": [128, 1, 1], "registers per thread": 32}
    launch |= {"blocks per SM": blocks, "est. achieved occupancy %": occupancy}
    yield _span("cpu_op", operator, *called, {"External id": ids["External id"]})
    yield _span("cuda_runtime", "cudaLaunchKernel", *launched, ids)
    yield _span("kernel", kernel, *ran, ids | launch, pid=0, tid=20 if kernel == NCCL else 7)
    place = {"ts": ran[0], "pid": 0, "tid": 20 if kernel == NCCL else 7}
    yield from _flow("ac2g", {"ts": launched[0]}, place)


def _flow(category, source, target):
    common = {"cat": category, "name": category, "id": next(_ids), "pid": 7, "tid": 1}
    return {"ph": "s", **common, **source}, {"ph": "f", "bp": "e", **common, **target}


def _memory(time, size, total):
    args = {"Device Type": 1, "Device Id": 0, "Addr": 16, "Bytes": size}
    args |= {"Total Allocated": total, "Total Reserved": 2**20}
    place = {"pid": 7, "tid": 1, "ts": time}
    return {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", **place, "args": args}
