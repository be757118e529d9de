import os
import shutil
import uuid

import hypothesis
import pytest

from tests.support import perfetto_check, postgres
from tests.support.collector import Collector, clean_environment
from tests.support.needs import need
from tests.support.programs import Programs

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    for name in set(os.environ) - set(clean_environment()):
        if not name.startswith("TRACE_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TRACE_SPOOL_DIR", str(tmp_path / "spool"))


@pytest.fixture
def run():
    return f"run-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def cluster():
    need(postgres.find_binaries(), postgres.HOW_TO_GET)
    with postgres.Postgres() as started:
        yield started


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_database(request, tmp_path_factory):
    """Makes the URL of an empty database, once for each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("cluster").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/traces.db"


@pytest.fixture(scope="session")
def collector(new_database, tmp_path_factory):
    """A collector on each kind of database."""
    with Collector(new_database(), tmp_path_factory.mktemp("collector") / "log") as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="session")
def sink(tmp_path_factory):
    """One collector, for tests that are about the client."""
    folder = tmp_path_factory.mktemp("sink")
    with Collector(f"sqlite:///{folder}/traces.db", folder / "log") as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture
def perfetto(tmp_path):
    """Loads a trace into the real trace processor, and asserts that nothing was lost."""
    need(shutil.which("node"), "install Node.js 20 or later (https://nodejs.org)")

    def load(collector, run, *queries, **filters):
        response = collector.http.get(f"/runs/{run}/trace", params=filters)
        file = tmp_path / "trace.json"
        file.write_bytes(response.raise_for_status().content)
        phases = [event["ph"] for event in response.json()["traceEvents"]]
        samples = sum(len(e["args"]) for e in response.json()["traceEvents"] if e["ph"] == "C")
        report = perfetto_check.check(file, queries)
        assert report["errors"] == {}
        assert report["slices"] == phases.count("X") + phases.count("i")
        assert (report["counters"], report["incomplete_slices"]) == (samples, 0)
        return report

    return load


@pytest.fixture
def programs(sink, tmp_path):
    runner = Programs(tmp_path, sink.url)
    yield runner
    runner.end_all()
