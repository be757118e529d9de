"""save a run's trace as a file for Perfetto"""

import argparse
import contextlib
import gzip
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trace_client.cli import display
from trace_client.cli.common import CommandError, add_json_option
from trace_client.cli.reading import Reader, add_run_and_filters, run_path

_SPAN = b'\n{"ph":"X"'


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_filters(parser)
    meaning = (
        "a name that ends in .gz is compressed, and - is standard output (default: ID.json.gz)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help=meaning)
    parser.add_argument("--max-spans", type=int, help="0 is all (default: what Perfetto can open)")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    name = options.output or f"{options.run}.json.gz"
    if name != "-" and Path(name).is_dir():
        raise CommandError(f"{name} is a folder; name a file")
    if name != "-" and Path(name).is_file() and Path(name).stat().st_size and not options.force:
        raise CommandError(f"{name} exists; add --force to replace it")
    path = run_path(options, "trace", max_spans=options.max_spans)
    with Reader(options).stream(path, {"accept-encoding": "gzip"}) as response:
        if "trace-span-count" not in response.headers:
            raise CommandError("the answer is not a collector's trace; check the address")
        spans, omitted = (
            int(response.headers[f"trace-{n}"]) for n in ("span-count", "omitted-spans")
        )
        written = seen = 0
        with _created(name) as file, contextlib.closing(display.Progress(spans)) as progress:
            for chunk in response.iter_bytes():
                _write(file, chunk, name)
                written, seen = written + len(chunk), seen + chunk.count(_SPAN)
                progress.show(seen, f"{written / 2**20:,.1f} MiB")
    summary = f"wrote {display.counted(spans, 'span')} to {name}"
    if omitted:
        summary += (
            f", and left out the {omitted:,} smallest; narrow the filters or add --max-spans 0"
        )
    if options.json:
        summary = json.dumps({"file": name, "span_count": spans, "omitted_spans": omitted})
    print(summary, file=sys.stderr if name == "-" else sys.stdout)
    return 0


def _write(file: IO[bytes], chunk: bytes, name: str) -> None:
    try:
        file.write(chunk)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"cannot write {name}: {error.strerror}") from None


@contextlib.contextmanager
def _created(name: str) -> Iterator[Any]:
    """The file appears only once it is whole."""
    if name == "-":
        yield sys.stdout.buffer
        return
    final = Path(name)
    is_special = final.exists() and not final.is_file()  # Such as /dev/stdout or a pipe.
    final = final if is_special else final.resolve()
    partial = final if is_special else final.with_name(f".{final.name}.{os.getpid()}.partial")
    try:
        with gzip.open(partial, "wb", 3) if name.endswith(".gz") else partial.open("wb") as file:
            yield file
        if not is_special:
            partial.replace(final)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise CommandError(f"cannot write {name}: {error.strerror}") from None
    finally:
        if not is_special:
            with contextlib.suppress(OSError):
                partial.unlink()
