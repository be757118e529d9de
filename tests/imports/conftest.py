import json

import pytest

from trace_client import cli


@pytest.fixture
def tracectl(sink, capsys):
    """Runs a command in this process, and returns its exit status and what it printed."""

    def call(*arguments, collector=sink):
        status = cli.main([*map(str, arguments), "--url", collector.url])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def import_paths(tracectl, run):
    def call(*paths, into=run):
        status, out, err = tracectl("import", *paths, "--run", into, "--json")
        assert status == 0, err
        return json.loads(out)["imported"]

    return call


@pytest.fixture
def ask(sink, run):
    """Reads one of the run's routes, with all rows."""
    return lambda route="", **query: sink.get(
        f"/runs/{run}/{route}".rstrip("/"), **{"limit": 0} | query
    )
