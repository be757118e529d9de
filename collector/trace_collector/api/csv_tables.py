"""Tables as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from pydantic import BaseModel

TableFormat = Annotated[Literal["json", "csv"], Query(alias="format")]
ALSO_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_csv(rows: Sequence[BaseModel], kind: type[BaseModel], filename: str) -> Response:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(kind.model_fields)
    writer.writerows([_cell(value) for _, value in row] for row in rows)
    headers = {"Content-Disposition": f'attachment; filename="{filename}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    value = value.replace("\0", "\ufffd")
    # A spreadsheet would run it as a formula.
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
