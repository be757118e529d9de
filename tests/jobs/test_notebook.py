from jupyter_client.manager import start_new_kernel

SET_UP = """
import torch, trace_client as tc
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tc.watch(model, optimizer)
"""
TRAIN = """
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_cells_can_be_run_again_in_any_order(sink, run, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel()

    def execute(cell, expected="ok"):
        reply = client.execute_interactive(cell, timeout=120, output_hook=lambda _: None)["content"]
        assert reply["status"] == expected, reply

    try:
        execute("import trace_client as tc\nwith tc.span('tracing is still off'): pass")
        execute(f"%env TRACE_COLLECTOR_URL={sink.url}\n%env TRACE_RUN_ID={run}")
        for cell in (SET_UP, TRAIN, TRAIN, "old = optimizer", SET_UP, SET_UP, TRAIN):
            execute(cell)
        execute("tc.begin('across cells')")
        execute("with tc.span('fails'): 1 / 0", "error")
        execute("tc.end('across cells')")
        in_a_run = f"with tc.run(id='{run}-' + str(len(In))) as last:" + TRAIN.replace("\n", "\n  ")
        execute(in_a_run)
        execute(in_a_run + "\nassert tc.flush()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    rows = sink.rows(run)
    assert [rows[name]["calls"] for name in ("step", "Linear.forward", "Linear.backward")] == [
        9
    ] * 3
    assert rows["across cells"]["calls"] == rows["fails"]["calls"] == 1
    assert sink.get(f"/runs/{run}")["status"] == "finished"
    others = [
        entry["id"] for entry in sink.get("/runs")["runs"] if entry["id"].startswith(f"{run}-")
    ]
    assert [sink.rows(other)["step"]["calls"] for other in others] == [3, 3]
