"""The client's settings, from `TRACE_*` variables and the arguments of `run`."""

import contextlib
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from trace_client.captures import orders
from trace_client.messages import warn_once
from trace_client.values import text

_DETAIL_LEVELS = ("auto", "full", "steps")
_OPTIONAL_PARTS = ("collectives", "commands", "device_time", "hangs")
_MAX_HANG_SECONDS = 10**6
_RUN_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}")
_DEFAULT_SPOOL_MB = 1024.0


@dataclass(frozen=True)
class Settings:
    url: str | None
    token: str | None = field(repr=False)
    run_id: str | None
    name: str | None
    tags: dict[str, str]
    role: str
    detail: str
    ca_file: str | None
    spool_dir: Path
    spool_bytes: int
    hang_ns: int | None
    disabled: frozenset[str]
    capture: orders.Order | None
    ops: bool
    nvtx: bool

    @classmethod
    def from_environment(cls) -> "Settings":
        url, run_id = _variable("TRACE_COLLECTOR_URL"), _variable("TRACE_RUN_ID")
        return cls(
            url=url and with_scheme(url),
            token=_variable("TRACE_COLLECTOR_TOKEN"),
            run_id=run_id and valid_run_id(run_id),
            name=_variable("TRACE_RUN_NAME"),
            tags=_tags(_variable("TRACE_RUN_TAGS") or ""),
            role=text(_variable("TRACE_ROLE") or "", 128),
            detail=_detail(),
            ca_file=_variable("TRACE_CA_FILE"),
            spool_dir=_spool_dir(),
            spool_bytes=_spool_bytes(),
            hang_ns=_hang_ns(),
            disabled=_disabled(),
            capture=orders.from_variables(
                *map(
                    _variable, ("TRACE_CAPTURE_STEPS", "TRACE_CAPTURE_RANKS", "TRACE_CAPTURE_WITH")
                )
            ),
            ops=_switch("TRACE_OPS"),
            nvtx=_switch("TRACE_NVTX"),
        )


def with_scheme(url: str) -> str:
    url = url.strip()
    return (url if "://" in url else f"http://{url}").rstrip("/")


def printable(url: str) -> str:
    """Return `url` without the credentials that it may hold."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return url.rpartition("@")[2]
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def valid_run_id(wanted: str) -> str:
    """Return `wanted`, or a valid id that every rank derives from it alike."""
    if _RUN_ID.fullmatch(wanted):
        return wanted
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", wanted).strip(".-")[:100] or "run"
    run_id = f"{stem}-{hashlib.sha256(wanted.encode(errors='replace')).hexdigest()[:6]}"
    warn_once(
        "run id",
        f"a run id has up to 128 letters, digits and '._-'; using {run_id!r} for {wanted!r}",
    )
    return run_id


def _variable(name: str) -> str | None:
    # `docker run --env-file` passes on the quotes and carriage returns of the file.
    value = os.environ.get(name, "").strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return value or None


def _switch(name: str) -> bool:
    value = (_variable(name) or "0").lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        warn_once(name, f"{name}={value!r} is neither 1 nor 0; leaving it off")
    return value in ("1", "true", "yes", "on")


def _tags(spec: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in spec.split(",") if item.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _detail() -> str:
    level = (_variable("TRACE_DETAIL") or "auto").lower()
    if level in _DETAIL_LEVELS:
        return level
    warn_once("detail", f"TRACE_DETAIL={level!r} is not auto, full or steps; using auto")
    return "auto"


def _hang_ns() -> int | None:
    if (seconds := _variable("TRACE_HANG_SECONDS")) is None:
        return None
    with contextlib.suppress(ValueError):
        if (number := float(seconds.removesuffix("s"))) > 0:
            return int(min(number, _MAX_HANG_SECONDS) * 1e9)
    warn_once("hang", f"TRACE_HANG_SECONDS={seconds!r} is not a number above 0; ignoring it")
    return None


def _disabled() -> frozenset[str]:
    named = frozenset((_variable("TRACE_DISABLE") or "").lower().replace(",", " ").split())
    if unknown := named.difference(_OPTIONAL_PARTS):
        known = ", ".join(_OPTIONAL_PARTS)
        warn_once("disable", f"TRACE_DISABLE has {min(unknown)!r}, which is not one of {known}")
    return named


def _spool_dir() -> Path:
    try:
        if chosen := _variable("TRACE_SPOOL_DIR"):
            return Path(chosen).expanduser().absolute()
        state = _variable("XDG_STATE_HOME") or _variable("LOCALAPPDATA")
        return Path(state or Path.home() / ".local" / "state") / "trace-collector" / "spool"
    except (RuntimeError, OSError):  # A container's user may have no home.
        return Path(tempfile.gettempdir()) / f"trace-collector-spool-{os.getuid()}"


def _spool_bytes() -> int:
    megabytes = _variable("TRACE_SPOOL_MAX_MB") or _DEFAULT_SPOOL_MB
    try:
        return int(float(megabytes) * 2**20)
    except (ValueError, OverflowError):
        warn_once("spool size", f"TRACE_SPOOL_MAX_MB={megabytes!r} is not a number; ignoring it")
        return int(_DEFAULT_SPOOL_MB * 2**20)
