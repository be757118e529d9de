"""The findings that the webhook has been, or is yet to be, told of."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from trace_collector.store import catalog
from trace_collector.store.database import Database
from trace_collector.store.schema import notifications

_LEASE_NS = 30 * 10**9
_FIRST_RETRY_NS = 2 * 10**9
_LONGEST_RETRY_NS = 600 * 10**9
_MAX_TRIES = 150  # About a day.


@dataclass(frozen=True)
class Notification:
    run_id: str
    key: str
    body: dict[str, Any]
    tries: int


class Notifications:
    def __init__(self, database: Database) -> None:
        self._database = database

    def known(self, run_id: str) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(sa.select(notifications.c.key).filter_by(run_id=run_id)))

    def add(self, run_id: str, key: str, body: dict[str, Any]) -> None:
        row = {"run_id": run_id, "key": key, "body": body, "tries": 0, "due_ns": 0}
        with self._database.write() as connection:
            if catalog.lock_run(connection, run_id) is not None:
                connection.execute(self._database.insert_if_absent(notifications), row)

    def claim(self) -> Notification | None:
        """Take one that is due. No other replica gets it until its lease runs out."""
        now = self._database.now_ns()
        due = sa.select(notifications).where(notifications.c.due_ns <= now)
        with self._database.read() as connection:
            row = connection.execute(due.order_by(notifications.c.due_ns).limit(1)).first()
        if row is None:
            return None
        found = Notification(row.run_id, row.key, row.body, row.tries + 1)
        is_ours = self._update(found, row.tries, tries=found.tries, due_ns=now + _LEASE_NS)
        return found if is_ours else None

    def settle(self, notification: Notification, *, was_sent: bool) -> None:
        pause = min(_FIRST_RETRY_NS << min(notification.tries - 1, 16), _LONGEST_RETRY_NS)
        is_over = was_sent or notification.tries >= _MAX_TRIES
        due = None if is_over else self._database.now_ns() + pause
        self._update(notification, notification.tries, due_ns=due)

    def _update(self, notification: Notification, if_tries: int, **changes: Any) -> bool:
        same = {"run_id": notification.run_id, "key": notification.key, "tries": if_tries}
        with self._database.write() as connection:
            changed = connection.execute(notifications.update().filter_by(**same).values(changes))
            return bool(changed.rowcount)
