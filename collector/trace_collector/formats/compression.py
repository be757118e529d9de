"""Compression, by ISA-L for its speed. Decompression stops at a limit."""

from collections.abc import Iterator

from isal import isal_zlib

from trace_collector.errors import InvalidInput, TooLarge
from trace_collector.model.limits import MAX_BODY_BYTES

_ZLIB, _GZIP = 15, 31
_MAX_GZIP_MEMBERS = 64


def inflate(data: bytes | memoryview, *, gzip: bool) -> bytes:
    """Inflate one zlib stream, or gzip members in a row."""
    parts, room = [], MAX_BODY_BYTES
    for _ in range(_MAX_GZIP_MEMBERS if gzip else 1):
        inflater = isal_zlib.decompressobj(_GZIP if gzip else _ZLIB)
        try:
            parts.append(inflater.decompress(data, room + 1))
        except isal_zlib.error as error:  # type: ignore[misc]
            raise InvalidInput(f"the body cannot be decompressed: {error}") from None
        if (room := room - len(parts[-1])) < 0:
            raise TooLarge(f"the body is over {MAX_BODY_BYTES >> 20} MiB when decompressed")
        if not inflater.eof:
            raise InvalidInput("the compressed body is cut short")
        if not (data := inflater.unused_data):
            return b"".join(parts)
    raise InvalidInput("the body goes on after the end of its compressed data")


def gzipped(chunks: Iterator[bytes | memoryview]) -> Iterator[bytes]:
    deflater = isal_zlib.compressobj(1, wbits=_GZIP)
    yield from filter(None, map(deflater.compress, chunks))
    yield deflater.flush()
