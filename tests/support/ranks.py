"""Starts the ranks of a real gloo job, with no launcher to end them when one fails."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.collector import clean_environment, wait_for

ROOT = Path(__file__).parents[2]


class Job:
    def __init__(self, folder, pids):
        self.folder = folder
        self.pids = pids

    def status(self, rank):
        path = self.folder / f"{rank}.status"
        return int(path.read_text()) if path.exists() else None

    def output(self, rank):
        path = self.folder / f"{rank}.log"
        return path.read_text() if path.exists() else ""

    def wait(self, ranks=None, timeout=120):
        ranks = range(len(self.pids)) if ranks is None else ranks
        wait_for(lambda: None not in map(self.status, ranks), timeout, "the job's end")
        return [self.status(rank) for rank in ranks]

    def finish(self):
        statuses = self.wait()
        outputs = [self.output(rank) for rank in range(len(self.pids))]
        assert not any(statuses), outputs
        assert not any("[trace-collector] warning" in output for output in outputs), outputs
        return outputs

    def signal(self, number, ranks=None):
        for rank in range(len(self.pids)) if ranks is None else ranks:
            if self.status(rank) is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pids[rank], number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self.jobs = []
        self._zygote = subprocess.Popen(
            [sys.executable, "-m", "tests.support.zygote"],
            env=clean_environment(OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=ROOT),
            cwd=ROOT,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def start(self, command, ranks, **variables):
        """`command` is Python source, or a program's path and its arguments."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        if isinstance(command, str):
            (folder / "program.py").write_text(command)
            command = [folder / "program.py"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        variables |= {"WORLD_SIZE": ranks, "TRACE_SPOOL_DIR": folder / "spool"}
        pids = []
        for rank in range(ranks):
            request = {
                "command": command,
                "variables": {
                    name: str(value) for name, value in (variables | {"RANK": rank}).items()
                },
                "status": folder / f"{rank}.status",
                "output": folder / f"{rank}.log",
            }
            print(json.dumps(request, default=str), file=self._zygote.stdin, flush=True)
            pids.append(int(self._zygote.stdout.readline()))
        self.jobs.append(Job(folder, pids))
        return self.jobs[-1]

    def end_jobs(self):
        while self.jobs:
            self.jobs.pop().kill()

    def close(self):
        self._zygote.communicate(timeout=30)
