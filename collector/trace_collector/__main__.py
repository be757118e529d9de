"""The `trace-collector` command."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trace_collector.errors import CollectorError
from trace_collector.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, settings = options.pop("command"), Settings(**options)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("trace_collector").setLevel(logging.INFO)
    try:
        command(settings)
    except CollectorError as error:
        print(f"trace-collector: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        advice = "install the project with its server extra, as in: pip install '.[server]'"
        print(f"trace-collector: {error.name} is missing; {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(settings: Settings) -> None:
    from trace_collector.server import serve

    serve(settings)


def _migrate(settings: Settings) -> None:
    from trace_collector.store.database import Database
    from trace_collector.store.migrate import migrate

    with contextlib.closing(Database(settings.database)) as database:
        print(f"{database} is at schema revision {migrate(database)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trace-collector", description="Stores and serves traces."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser("serve", help="run the collector, migrating its database first")
    migrate = commands.add_parser("migrate", help="bring the database's schema up to date")
    serve.set_defaults(command=_serve)
    migrate.set_defaults(command=_migrate)
    for command in (serve, migrate):
        _option(command, "database", "TRACE_DATABASE_URL", "sqlite:///FILE or postgresql://...")
    _option(serve, "host", "TRACE_HOST", "the address to listen on")
    _option(serve, "port", "TRACE_PORT", "0 picks a free one", type=_port)
    _option(serve, "logdir", "TRACE_LOGDIR", "a folder of profiler files to watch", type=_folder)
    _option(serve, "token", "TRACE_COLLECTOR_TOKEN", "needed to read or change data", type=_token)
    _option(serve, "perfetto_url", "TRACE_PERFETTO_URL", "Perfetto's UI", type=_web_address)
    _option(serve, "webhook_url", "TRACE_WEBHOOK_URL", "gets serious findings", type=_exact_address)
    _option(serve, "public_url", "TRACE_PUBLIC_URL", "for the webhook's links", type=_web_address)
    _option(
        serve,
        "auto_capture",
        "TRACE_AUTO_CAPTURE",
        "profile a straggler and a healthy peer for a few steps",
        nargs="?",
        const=True,
        metavar="on|off",
        type=_switch,
    )
    _option(
        serve,
        "allowed_hosts",
        "TRACE_ALLOWED_HOSTS",
        "comma-separated domain names that browsers may use when there is no token",
        type=lambda text: tuple(name.strip() for name in text.split(",")),
    )
    return parser


def _option(
    parser: argparse.ArgumentParser, name: str, variable: str, meaning: str, **extra: Any
) -> None:
    default = getattr(Settings(), name)
    parser.add_argument(
        f"--{name.replace('_', '-')}",
        default=os.environ.get(variable, "").strip() or default,
        help=f"{meaning} ({variable}{f'; default {default}' if default else ''})",
        **extra,
    )


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither on nor off")
    return text.lower() in ("1", "true", "yes", "on")


def _folder(text: str) -> Path:
    folder = Path(text).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return folder


def _token(text: str) -> str:
    if not (text.strip() and text.isascii() and text.isprintable()):
        raise argparse.ArgumentTypeError("a token is printable ASCII, and not empty")
    return text.strip()


def _exact_address(text: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and text.isprintable()
        ):
            return text
    raise argparse.ArgumentTypeError("it is not an http or https address")


def _web_address(text: str) -> str:
    return _exact_address(text).partition("#")[0].rstrip("/")


if __name__ == "__main__":
    sys.exit(main())
