"""Imports torch once, and forks a process for each request, which saves each rank seconds.

A request is a line of JSON on standard input. The child runs the program and exits as any other.
"""

import json
import os
import runpy
import select
import signal
import sys
from pathlib import Path

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401


def serve():
    """Returns only in a child."""
    children = {}
    while True:
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = children.pop(ended[0])
            status.with_suffix(".new").write_text(str(os.waitstatus_to_exitcode(ended[1])))
            status.with_suffix(".new").rename(status)
        if not select.select([sys.stdin], [], [], 0.02)[0]:
            continue
        if not (line := sys.stdin.readline()):
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        request = json.loads(line)
        if not (pid := os.fork()):
            return request
        children[pid] = Path(request["status"])
        print(pid, flush=True)


if __name__ == "__main__":
    request = serve()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Shells ignore it in background jobs.
    os.environ.update(request["variables"])
    os.chdir(Path(request["output"]).parent)
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")
