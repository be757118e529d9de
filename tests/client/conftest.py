import pytest

import trace_client as tc
from trace_client import messages
from trace_client.probes import watching


class Traced:
    """The run that the test's own process records into."""

    def __init__(self, collector, run):
        self.collector = collector
        self.run = run

    def spans(self, name=None, **filters):
        assert tc.flush()
        found = self.collector.spans(self.run, **filters)
        return [span for span in found if name in (None, span["name"])]

    def rows(self, **parameters):
        assert tc.flush()
        return self.collector.rows(self.run, **parameters)

    def calls(self, **parameters):
        return {key: row["calls"] for key, row in self.rows(**parameters).items()}

    def get(self, route, **parameters):
        assert tc.flush()
        return self.collector.get(f"/runs/{self.run}{route}", **parameters)

    def counter(self, name):
        (series,) = self.get("/counters", name=name)["series"]
        return [(point["step"], point["value"]) for point in series["points"]]


@pytest.fixture(autouse=True)
def fresh_client():
    messages._said.clear()
    yield
    for watch in watching._watches[:]:
        watch.detach()


@pytest.fixture
def detail():
    return "full"


@pytest.fixture
def traced(sink, run, detail, monkeypatch):
    monkeypatch.setenv("TRACE_DETAIL", detail)
    with tc.run(url=sink.url, id=run):
        yield Traced(sink, run)
