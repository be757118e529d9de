"""Finds what there is to import under the paths that a user names."""

import contextlib
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trace_client.cli.common import CommandError

_ASCEND_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ASCEND_TABLES = {"kernel_details", "operator_details", "operator_memory", "memory_record"}
_ASCEND_FILE = re.compile(r"[^.].*\.(csv|json)(\.gz)?", re.I)
# Gzip, a pickle, and UTF-16 or UTF-32.
_BINARY_TRACE = re.compile(
    rb"\x1f\x8b|\x80|\xff\xfe|\0{0,2}\xfe\xff|\0{0,3}[ -~]\0|.{257}ustar", re.S
)
_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class Upload:
    path: Path
    name: str
    members: tuple[Path, ...] = ()  # Of an Ascend worker's folder, which goes as one archive.
    was_named: bool = False  # A file that is merely in a folder may well be no trace.

    @property
    def size(self) -> int:
        with contextlib.suppress(OSError):
            return sum(file.stat().st_size for file in self.members or [self.path])
        return 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        if not self.members:
            with self.path.open("rb") as file:
                yield file
            return
        with tempfile.TemporaryFile() as packed:
            with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
                for member in self.members:
                    archive.add(member, member.name, recursive=False)
            packed.seek(0)
            yield packed

    def may_be_a_trace(self) -> bool:
        """Spare the upload of checkpoints and the like. The collector decides about the rest."""
        if self.was_named or self.members:
            return True
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"\x80"):
            return any(key in head for key in (b"segments", b"total_size", b"device_traces"))
        return b"\0" not in head[:4096] or bool(_BINARY_TRACE.match(head))


def find(paths: Sequence[Path]) -> list[Upload]:
    found: dict[str, Upload] = {}
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    for path, given in zip(absolute, paths, strict=True):
        if not path.exists():
            raise CommandError(f"there is no file or folder {given}")
        # Names must tell the files apart, since they may be all that is known of the workers.
        is_shared = sum(other.name == path.name for other in absolute) > 1
        above = Path(os.path.commonpath(absolute)) if is_shared else path.parent
        uploads = (
            _in_folder(path, above if is_shared else path)
            if path.is_dir()
            else [Upload(path, _name(path, above), was_named=True)]
        )
        for upload in uploads:
            found.setdefault(os.path.realpath(upload.path), upload)
    return list(found.values())


def _in_folder(root: Path, above: Path) -> Iterator[Upload]:
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(root, onerror=_refuse, followlinks=True):
        here, real = Path(folder), os.path.realpath(folder)
        subfolders[:] = sorted((name for name in subfolders if name[0] != "."), key=_natural)
        if real in seen:  # Links may lead in a circle.
            subfolders.clear()
            continue
        seen.add(real)
        files = [
            here / name
            for name in sorted(names, key=_natural)
            if name[0] != "." and (here / name).is_file()
        ]
        has_tables = any(name.partition(".")[0] in _ASCEND_TABLES for name in names)
        if has_tables or _ASCEND_OUTPUT in (here.name, *subfolders):
            subfolders.clear()
            worker = here.parent if here.name == _ASCEND_OUTPUT else here
            files += [*(here / _ASCEND_OUTPUT).glob("*"), *worker.glob("profiler_info*.json")]
            members = sorted({file for file in files if _ASCEND_FILE.fullmatch(file.name)})
            if members:
                yield Upload(worker, _name(worker, above), tuple(members), was_named=True)
        else:
            yield from (Upload(file, _name(file, above)) for file in files)


def _natural(name: str) -> list[str]:
    """The order in which the collector numbers workers that state no rank."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), part) for part in name.split(".")]


def _name(path: Path, above: Path) -> str:
    return path.relative_to(above).as_posix() if above in path.parents else path.name


def _refuse(error: OSError) -> None:
    raise error
