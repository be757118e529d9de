"""Columns of text as numbers."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from trace_collector.model.tables import Ints

MISSING = -(2**63)
_LARGEST = 2**62
_PLAIN = r"^-?[0-9]{1,16}(\.[0-9]{1,18})?$"
_ANY = r"[-+]?([0-9]{1,40}\.?[0-9]{0,400}|\.[0-9]{1,400})([eE][-+]?[0-9]{1,3})?"
_PADDING = "\"' \t\r\n\u00a0"
_ONE_DIGIT_MORE = pc.CastOptions(pa.decimal128(38, 4), allow_decimal_truncate=True)


def text_array(texts: Sequence[Any]) -> pa.Array:
    """Join objects that hold valid UTF-8 into one array."""
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, texts), np.int32, len(texts)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def nanoseconds(microseconds: pa.Array) -> Ints:
    """Convert exactly, since a double cannot hold epoch microseconds with decimals. What is no
    number is MISSING, and what is absurdly large stays so."""
    texts = pc.utf8_trim(microseconds, _PADDING)
    is_plain = np.asarray(pc.match_substring_regex(texts, _PLAIN))
    result = np.full(len(texts), MISSING)
    if is_plain.any():
        rounded = pc.round(pc.cast(texts.filter(is_plain), options=_ONE_DIGIT_MORE), 3)
        words = np.frombuffer(rounded.cast(pa.decimal128(38, 3)).buffers()[1], np.int64)
        low, high = words[: 2 * len(rounded)].reshape(-1, 2).T
        result[is_plain] = np.where(high == low >> 63, low.clip(-_LARGEST, _LARGEST), _LARGEST)
    rows = np.flatnonzero(~is_plain)
    for row, text in zip(rows.tolist(), texts.take(rows).to_pylist(), strict=True):
        if re.fullmatch(_ANY, text):
            result[row] = max(min(round(Decimal(text) * 1000), _LARGEST), -_LARGEST)
    return result


def reals(texts: pa.Array) -> npt.NDArray[np.float64]:
    """What is no finite number is NaN."""
    texts = pc.utf8_ltrim(pc.utf8_trim(texts, _PADDING), "+")
    is_number = np.asarray(pc.match_substring_regex(texts, f"^{_ANY}$"))
    result = np.full(len(texts), np.nan)
    result[is_number] = texts.filter(is_number).cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(result), result, np.nan)
