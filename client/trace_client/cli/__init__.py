"""`tracectl`. Each command is a module with `configure(parser)` and `execute(options)`."""

import argparse
import sys
from collections.abc import Sequence

from trace_client.cli import doctor, run, sync
from trace_client.cli.common import CommandError

_COMMANDS = {"run": run, "sync": sync, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tracectl", description="Works with a Trace Collector.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--url", help="the collector (default: TRACE_COLLECTOR_URL)")
        command.set_defaults(execute=module.execute)
        module.configure(command)
    options = parser.parse_args(argv)
    try:
        return int(options.execute(options))
    except (CommandError, OSError) as error:
        print(f"tracectl: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 130
