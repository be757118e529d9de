"""Tables as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, get_args

from fastapi import Query, Response
from pydantic import BaseModel

TableFormat = Annotated[Literal["json", "csv"], Query(alias="format")]
ALSO_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def in_format(output: str, result: BaseModel, table: str, filename: str) -> BaseModel | Response:
    """Return the result, or as CSV the list in its field `table`."""
    if output != "csv":
        return result
    (kind,) = get_args(type(result).model_fields[table].annotation)
    return as_csv(getattr(result, table), kind, filename)


def as_csv(rows: Sequence[BaseModel], kind: type[BaseModel], filename: str) -> Response:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_headings(kind))
    writer.writerows(map(_cells, rows))
    headers = {"Content-Disposition": f'attachment; filename="{filename}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


def _headings(kind: type[BaseModel]) -> Iterator[str]:
    """A field with fields of its own becomes a column for each."""
    for name, field in kind.model_fields.items():
        inner = getattr(field.annotation, "model_fields", None)
        yield from (f"{name}.{part}" for part in inner) if inner else [name]


def _cells(row: BaseModel) -> Iterator[object]:
    for _, value in row:
        yield from _cells(value) if isinstance(value, BaseModel) else [_cell(value)]


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = "\n".join(value)
    if not isinstance(value, str):
        return value
    value = value.replace("\0", "\ufffd")
    # A spreadsheet would run it as a formula.
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
