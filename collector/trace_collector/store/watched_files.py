"""The files of log folders that have been dealt with, so that a restart reads none again."""

import sqlalchemy as sa

from trace_collector.store.database import Database
from trace_collector.store.schema import watched_files


class WatchedFiles:
    def __init__(self, database: Database) -> None:
        self._database = database

    def versions(self) -> dict[str, str]:
        with self._database.read() as connection:
            rows = connection.execute(sa.select(watched_files))
            return {row.path_digest: row.version for row in rows}

    def note(self, path_digest: str, version: str) -> None:
        row = {"path_digest": path_digest, "version": version}
        with self._database.write() as connection:
            connection.execute(self._database.insert_if_absent(watched_files), row)
            connection.execute(watched_files.update().filter_by(path_digest=path_digest), row)
