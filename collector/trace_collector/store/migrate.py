"""Brings a database's schema up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from trace_collector.errors import Conflict, UnsupportedVersion
from trace_collector.store import schema
from trace_collector.store.database import Database

_ADVISORY_LOCK = 0x74726163


def migrate(database: Database) -> str:
    """Apply the missing migrations in one transaction, and return the schema's revision."""
    config = Config()
    config.set_main_option("script_location", str(_scripts()).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    with database.write() as connection:
        if not database.is_sqlite:  # Replicas may start together.
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        current = MigrationContext.configure(connection).get_current_revision()
        if current not in (None, *(script.revision for script in scripts.walk_revisions())):
            raise UnsupportedVersion(
                f"the database has schema revision {current!r}, which this collector does not "
                "know: it was written by a newer collector, or by another program"
            )
        taken = set(sa.inspect(connection).get_table_names()) & set(schema.metadata.tables)
        if current is None and taken:
            raise Conflict(f"the database already has another program's table {min(taken)!r}")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return str(scripts.get_current_head())


def _scripts() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "migrations"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "migrations"
