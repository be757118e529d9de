"""Diagnoses the live runs in the background, and posts each new serious finding once."""

import hashlib
import html
import ipaddress
import logging
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from trace_collector.analysis.diagnosis.diagnose import diagnose
from trace_collector.analysis.diagnosis.findings import Finding
from trace_collector.api.metrics import Metrics
from trace_collector.errors import NotFound, Unavailable
from trace_collector.model.selection import Filters
from trace_collector.store.notifications import Notification
from trace_collector.store.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS = 2.0
_PAUSE_PER_COST = 20
_ACTIVE_NS = 600 * 10**9
_TIMEOUT_SECONDS = 10.0


@dataclass
class _Watch:
    due: float = 0.0
    # The keys of the last diagnosis. Ranks report a moment apart, so a finding must be seen twice.
    seen: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)


class Webhook:
    def __init__(self, url: str, public_url: str | None, store: Store, metrics: Metrics) -> None:
        self._url, self._public_url = httpx.URL(url), public_url or ""
        self._store, self._metrics = store, metrics
        self._http = httpx.Client(timeout=_TIMEOUT_SECONDS, trust_env=not _is_local(self._url.host))
        self._watches: dict[str, _Watch] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_TICK_SECONDS)  # A post that is cut off is made again after a restart.

    def _run(self) -> None:
        with self._http:
            while not self._stopping.wait(_TICK_SECONDS):
                try:
                    self._tick()
                except Unavailable as error:
                    log.debug("the webhook waits, because %s", error)
                except Exception:
                    log.exception("the webhook failed")

    def _tick(self) -> None:
        self._watches = {
            r: self._watches.get(r, _Watch()) for r in self._store.active_runs(_ACTIVE_NS)
        }
        for run, watch in self._watches.items():
            if (started := time.monotonic()) < watch.due or self._stopping.is_set():
                continue
            try:
                self._look_at(run, watch)
            except NotFound:
                continue
            except Unavailable:
                raise
            except Exception:  # One run must not silence the others.
                log.exception("could not diagnose run %s", run)
            cost = time.monotonic() - started
            watch.due = started + max(_SHORTEST_PAUSE_SECONDS, cost * _PAUSE_PER_COST)
        while not self._stopping.is_set() and (due := self._store.notifications.claim()):
            was_sent = self._post(due)
            self._store.notifications.settle(due, was_sent=was_sent)
            if not was_sent:
                return

    def _look_at(self, run: str, watch: _Watch) -> None:
        findings = diagnose(self._store.view(run, Filters())).findings
        serious = {
            (_key(each), tuple(each.ranks)): each for each in findings if each.severity != "info"
        }
        known = self._store.notifications.known(run) if serious else set()
        for (key, ranks), finding in serious.items():
            if (key, ranks) in watch.seen and key not in known:
                self._store.notifications.add(run, key, self._body(run, finding))
        watch.seen = set(serious)

    def _body(self, run: str, finding: Finding) -> dict[str, Any]:
        link = self._public_url + finding.open_url
        # Chat services read `<...>` as mentions and links, and names come from the job.
        text = html.escape(f"Run {run}: {finding.message}", quote=False)
        text += f" {link}" if self._public_url else ""
        return {"text": text, "run": run, "url": link, "finding": finding.model_dump(mode="json")}

    def _post(self, notification: Notification) -> bool:
        identity = hashlib.sha256(f"{notification.run_id}/{notification.key}".encode()).hexdigest()[
            :32
        ]
        headers = {"Idempotency-Key": identity}
        try:
            with self._http.stream(
                "POST", self._url, json=notification.body, headers=headers
            ) as reply:
                problem = None if reply.is_success else f"it answered {reply.status_code}"
        except httpx.HTTPError as error:
            problem = type(error).__name__  # The message might hold the address, which is a secret.
        self._metrics.webhook_posts.labels("failed" if problem else "sent").inc()
        if problem:
            log.warning("could not post to the webhook at %s: %s", self._url.host, problem)
        return problem is None


def _key(finding: Finding) -> str:
    """A finding stays the same one while its cost, and the ranks that take turns, change."""
    pattern = getattr(finding.evidence, "pattern", None)
    who = finding.ranks[:1] if finding.kind == "straggler" and pattern != "rotating" else []
    identity = ascii((finding.attempt, finding.role, who))
    return f"{finding.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
