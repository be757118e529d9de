"""Finds what can be imported under a log folder, and the run that each belongs to."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trace_collector.model.limits import MAX_IMPORT_FILES

_ASCEND_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ASCEND_FILE = re.compile(r".*\.(csv|json)(\.gz)?", re.I)
_UNFINISHED = (".tmp", ".part", ".partial", "~")
_ID_CHARS = 100


@dataclass(frozen=True)
class Found:
    """A file, or the folder of an Ascend worker."""

    path: Path
    files: dict[Path, os.stat_result]

    @property
    def key(self) -> str:
        return _digest(self.path)

    @property
    def version(self) -> str:
        return _digest([(file.name, s.st_size, s.st_mtime_ns) for file, s in self.files.items()])

    @property
    def changed_at(self) -> float:
        return max(status.st_mtime for status in self.files.values())


def scan(root: Path) -> Iterator[Found]:
    seen: set[tuple[int, int]] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here, identity = Path(folder), None
        with contextlib.suppress(OSError):
            identity = (status := here.stat()).st_dev, status.st_ino
        if identity is None or identity in seen:  # Links may lead in a circle.
            subfolders.clear()
            continue
        seen.add(identity)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files = [here / name for name in sorted(names) if not name.startswith(".")]
        if _ASCEND_OUTPUT in subfolders or here.name == _ASCEND_OUTPUT:
            subfolders.clear()
            files += sorted((here / _ASCEND_OUTPUT).glob("[!.]*"))
            wanted = [file for file in files if _ASCEND_FILE.fullmatch(file.name)]
            if statuses := _statuses(wanted[:MAX_IMPORT_FILES]):
                yield Found(here, statuses)
        elif here.name.endswith("_ascend_pt"):  # Its raw data has not been analysed yet.
            subfolders.clear()
        else:
            statuses = _statuses([file for file in files if not file.name.endswith(_UNFINISHED)])
            yield from (Found(file, {file: status}) for file, status in statuses.items())


def run_of(root: Path, found: Found) -> tuple[str, str]:
    """Return the id and the name of the run, which is the folder that holds it."""
    folder = root if found.path == root else found.path.parent
    name = printable(folder.relative_to(root).as_posix() if folder != root else root.name or "logs")
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")[-_ID_CHARS:].lstrip(".")
    return name if plain == name else f"{plain or 'run'}-{_digest(name)[:8]}", name


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _statuses(files: list[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := file.stat()).st_mode) and status.st_size:
                found[file] = status
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
