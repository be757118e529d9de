"""Diagnoses the live runs in the background, and posts each new serious finding once."""

import hashlib
import html
import ipaddress
import logging
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from trace_collector.analysis.diagnosis.diagnose import diagnose
from trace_collector.analysis.diagnosis.findings import Finding
from trace_collector.api.metrics import Metrics
from trace_collector.errors import NotFound, Unavailable
from trace_collector.model.runs import SILENCE_NS
from trace_collector.model.selection import Filters
from trace_collector.store.background import Background
from trace_collector.store.notifications import Notification
from trace_collector.store.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS = 2.0
_SHARE_OF_TIME = 0.1
_ACTIVE_NS = 600 * 10**9
_TIMEOUT_SECONDS = 10.0


@dataclass
class _Watch:
    due: float = 0.0
    settled_at: int | None = None
    # The keys of the last diagnosis. Ranks report a moment apart, so a finding must be seen twice.
    seen: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)


class Webhook(Background):
    def __init__(self, url: str, public_url: str | None, store: Store, metrics: Metrics) -> None:
        # A post that closing cuts off is made again after a restart.
        super().__init__("webhook", close_seconds=_TICK_SECONDS)
        self._url, self._public_url = httpx.URL(url), public_url or ""
        self._store, self._metrics = store, metrics
        self._http = httpx.Client(timeout=_TIMEOUT_SECONDS, trust_env=not _is_local(self._url.host))
        self._watches: dict[str, _Watch] = {}
        self.start()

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
        heard = self._store.active_runs(_ACTIVE_NS)
        self._watches = {run: self._watches.get(run, _Watch()) for run in heard}
        live = {run: each for run, each in self._watches.items() if each.settled_at != heard[run]}
        for run, watch in live.items():
            if (started := time.monotonic()) < watch.due or self._stopping.is_set():
                continue
            try:
                watch.settled_at = heard[run] if self._look_at(run, watch) else None
            except NotFound:
                continue
            except Unavailable:
                raise
            except Exception:  # One run must not silence the others.
                log.exception("could not diagnose run %s", run)
            pause = (time.monotonic() - started) * len(live) / _SHARE_OF_TIME
            watch.due = started + max(_SHORTEST_PAUSE_SECONDS, pause)
        while not self._stopping.is_set() and (due := self._store.notifications.claim()):
            was_sent = self._post(due)
            self._store.notifications.settle(due, was_sent=was_sent)
            if not was_sent:
                return

    def _look_at(self, run: str, watch: _Watch) -> bool:
        """Return whether nothing can change until the run sends more."""
        view = self._store.view(run, Filters())
        findings = (each for each in diagnose(view).findings if each.severity != "info")
        serious = {(_key(finding), tuple(finding.ranks)): finding for finding in findings}
        known = self._store.notifications.known(run) if serious else set()
        for (key, ranks), finding in serious.items():
            if (key, ranks) in watch.seen and key not in known:
                self._store.notifications.add(run, key, self._body(run, finding))
        is_same, watch.seen = watch.seen == set(serious), set(serious)
        is_over = all(stream.status not in ("running", "hung") for stream in view.all_streams)
        return is_same and is_over and view.now_ns - view.run.heard_ns > SILENCE_NS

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
