"""Decompression that stops at a limit."""

import zlib

from trace_collector.errors import InvalidInput, TooLarge
from trace_collector.model.limits import MAX_BODY_BYTES

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


def inflate(data: bytes, max_members: int) -> bytes:
    """Inflate zlib or gzip data, which may be several members in a row."""
    parts, room = [], MAX_BODY_BYTES
    for _ in range(max_members):
        inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
        try:
            parts.append(inflater.decompress(data, room + 1))
        except zlib.error as error:
            raise InvalidInput(f"the body cannot be decompressed: {error}") from None
        if (room := room - len(parts[-1])) < 0:
            raise TooLarge(f"the body is over {MAX_BODY_BYTES >> 20} MiB when decompressed")
        if not inflater.eof:
            raise InvalidInput("the compressed body is cut short")
        if not (data := inflater.unused_data):
            return b"".join(parts)
    raise InvalidInput("the body goes on after the end of its compressed data")
