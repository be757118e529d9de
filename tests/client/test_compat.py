import json
import signal
import sys
import time

import pytest
import torch
from torch import nn

from tests.support.models import batch, linear, mlp, sgd, train
from trace_client.compat import SKIPED_MODULES, get_trace_api

trace_time, register_module_trace, trace_autograd_function, register_optimizer_trace = (
    get_trace_api("megatron")
)


def test_trace_time_nests_recurses_and_takes_any_name(traced):
    @trace_time("descend")
    def descend(n):
        return n and descend(n - 1)

    with pytest.raises(ValueError), trace_time(42, memory=True, flush=True):
        descend(2)
        raise ValueError
    assert traced.calls(category="megatron") == {"42": 1, "descend": 3}
    assert len(traced.get("/memory/curve")["devices"][0]["points"]) == 2


def test_modules_and_optimizers_are_traced_once_however_often_registered(traced):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(2):
        register_module_trace(model)
        register_module_trace(model[0])
        register_module_trace("not a module")
        register_optimizer_trace(optimizer)
    train(model, optimizer, 1)
    sides = {"Sequential": 1, "Linear": 2, "ReLU": 1}
    expected = {
        f"{name}.{side}": n for name, n in sides.items() for side in ("forward", "backward")
    }
    assert traced.calls(category="megatron") == expected | {"SGD.step": 1}


def test_skipped_wrapped_and_forward_only_modules(traced):
    class WrapName(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.forward_func = inner.forward

        def forward(self, x):
            return self.forward_func(x)

    model = nn.Sequential(linear(), WrapName(nn.Tanh()))
    SKIPED_MODULES.append("Sequential")
    try:
        register_module_trace(model, forward_only=True)
    finally:
        SKIPED_MODULES.clear()
    model(batch()).sum().backward()
    assert traced.calls(category="megatron") == {"Linear.forward": 1, "Tanh.forward": 1}


def test_autograd_functions(traced):
    @trace_autograd_function()
    @trace_autograd_function()
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(x, factor=2):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = inputs[1]

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    class Other:
        forward = staticmethod(len)

    x = torch.ones(1, requires_grad=True)
    Double.apply(x).backward()
    assert (x.grad.item(), trace_autograd_function()(Other).forward) == (2, len)
    assert traced.calls() == {"Double.forward": 1, "Double.backward": 1}


def test_any_object_with_a_step_method(traced):
    class ZeroOptimizer:
        def step(self, scale=1):
            self.reduce_gradients()
            return scale

        def reduce_gradients(self):
            pass

    register_optimizer_trace(optimizer := ZeroOptimizer())
    assert (optimizer.step(scale=3), ZeroOptimizer().step()) == (3, 1)
    assert traced.calls(category="megatron") == {
        "ZeroOptimizer.step": 1,
        "ZeroOptimizer.reduce_gradients": 1,
    }


def read_logs(folder):
    logs = {}
    for path in (folder / "log").iterdir():
        lines = path.read_text().splitlines()
        assert all(line.startswith("LOG_TRACE:{") and line.endswith("},") for line in lines)
        logs[path.name] = [json.loads(line[len("LOG_TRACE:") : -1]) for line in lines]
    return logs


LOGGED = """
    import torch
    from trace_client.compat import get_trace_api
    trace_time = get_trace_api("my/own")[0]
    _, register_module_trace, _, register_optimizer_trace = get_trace_api()
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    register_module_trace(model)
    register_optimizer_trace(optimizer)
    for _ in range(30):
        with trace_time("iteration"):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
"""


@pytest.mark.parametrize("with_collector", [False, True])
def test_log_files(programs, sink, run, with_collector):
    url = sink.url if with_collector else None
    process = programs.start(
        LOGGED, LOG_TRAIN_SCHEDULE=1, RANK=5, TRACE_RUN_ID=run, TRACE_COLLECTOR_URL=url
    )
    programs.finish(process)
    logs = read_logs(programs.folder)
    own, modules = (
        logs.pop(f"{stem}-rank-5_{process.pid}.txt") for stem in ("my_own", "nn.Module")
    )
    assert logs == {}
    begin, end = own[:2]
    common = {"name": "iteration", "cat": "my/own", "pid": process.pid, "tid": 1000}
    assert begin == common | {"ts": begin["ts"], "ph": "B"}
    assert end == common | {
        "ts": end["ts"],
        "ph": "E",
        "args": {"value(us)": end["ts"] - begin["ts"]},
    }
    assert abs(begin["ts"] / 1e6 - time.time()) < 600
    sample = ("memory", "C", 100)
    assert [(event["name"], event["ph"], event["tid"]) for event in modules] == 30 * [
        event
        for name in ("Linear.forward", "Linear.backward", "SGD.step")
        for event in (sample, (name, "B", 3), (name, "E", 3), sample)
    ]
    assert modules[0]["args"]["value"] > 2**20
    assert sink.has_run(run) == with_collector
    if with_collector:
        assert sink.rows(run)["Linear.backward"]["calls"] == 30


def test_a_killed_process_leaves_its_begin_in_the_log(programs):
    source = """
        import os
        from trace_client.compat import get_trace_api
        with get_trace_api("deepspeed")[0]("stuck"):
            os.kill(os.getpid(), 9)
    """
    programs.run(source, -signal.SIGKILL, LOG_TRAIN_SCHEDULE=1, TRACE_COLLECTOR_URL=None)
    (((event,),),) = [read_logs(programs.folder).values()]
    assert (event["name"], event["ph"], event["tid"]) == ("stuck", "B", 2)


def test_the_log_takes_its_rank_from_a_group_that_starts_later(programs):
    script = programs.write("""
        import sys, torch.distributed as dist
        from trace_client.compat import get_trace_api
        with get_trace_api("megatron")[0]("start-up"):
            store = f"file://{sys.path[0]}/store"
            dist.init_process_group("gloo", store, rank=int(sys.argv[1]), world_size=2)
        dist.barrier()
        dist.destroy_process_group()
    """)
    settings = {"LOG_TRAIN_SCHEDULE": 1, "TRACE_COLLECTOR_URL": None}
    ranks = [programs.start([sys.executable, script, rank], **settings) for rank in range(2)]
    for process in ranks:
        programs.finish(process)
    sizes = {name: len(events) for name, events in read_logs(programs.folder).items()}
    assert sizes == {
        f"megatron-rank-{rank}_{process.pid}.txt": 2 for rank, process in enumerate(ranks)
    }
