"""Lines of CSV as text cells or as numbers, read with pyarrow."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from gpucheck.train.data.lines import Lines
from gpucheck.train.types import Floats

MAX_COLUMNS = 1_000_001
# Semicolons come first, since a spreadsheet writes them where the comma is its decimal mark.
_DELIMITERS = ";,\t"
_DECIMAL_COMMA = r"^([-+]?\d*),(\d+([eE][-+]?\d+)?)$"
_THOUSANDS_POINT = re.compile(r"(?<![\w.])[1-9]\d{0,2}\.\d{3}(?![\w.,])")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "?")
_NUMBER_WORDS = dict.fromkeys(_MISSING, "nan") | {"true": "1", "false": "0"}


class CsvLayout:
    """A file's delimiter and number of columns, which its first line sets."""

    def __init__(self, lines: Lines, least_columns: int) -> None:
        unquoted = re.sub(r'"[^"]*"', "", lines.first)
        fitting = [mark for mark in _DELIMITERS if unquoted.count(mark) + 1 >= least_columns]
        if not fitting:
            raise lines.error(f"expected {least_columns} columns or more, with commas between")
        self.delimiter, self.width = fitting[0], unquoted.count(fitting[0]) + 1
        if self.width > MAX_COLUMNS:
            raise lines.error(f"it is over the limit of {MAX_COLUMNS:,} columns; use LIBSVM")
        (self.first_row,) = lines[:1].parse(self.texts)
        if self.delimiter == ";":
            _refuse_thousands_points(lines)

    def texts(self, lines: list[str]) -> list[list[str]]:
        """Give each line's cells."""
        cells = self._trimmed(self._split(lines).columns).to_pylist()
        return [cells[row :: len(lines)] for row in range(len(lines))]

    def numbers(self, lines: list[str], columns: Mapping[int, str]) -> Floats:
        """Give the values of `columns`, which maps positions to names. A missing one is NaN.

        An error quotes the first line's cell, as Lines.parse narrows it down to one line.
        """
        table = self._split(lines)
        try:
            values = _to_floats(self._trimmed(table.select(list(columns)).columns))
        except pa.ArrowInvalid:
            for position, name in columns.items():
                try:
                    _to_floats(cells := self._trimmed([table.column(position)]))
                except pa.ArrowInvalid:
                    value = cells[0].as_py()[:40]
                    raise ValueError(f"column {name[:40]}: {value!r} is not a number") from None
            raise
        return values.reshape(len(columns), len(lines)).T

    def _split(self, lines: list[str]) -> Any:
        # The empty row at the end goes missing if a quote is left open.
        text = "\n".join([*lines, self.delimiter * (self.width - 1)])
        text = re.sub(f'(?m)(^|{self.delimiter}) +"', r'\1"', text) if ' "' in text else text
        names, ragged = list(map(str, range(self.width))), []

        def skip_ragged(row: Any) -> str:
            ragged.append(row)
            return "skip"

        table = csv.read_csv(
            pa.py_buffer(data := f"{text}\n".encode()),
            csv.ReadOptions(
                column_names=names, use_threads=False, block_size=min(len(data), 1 << 30)
            ),
            csv.ParseOptions(delimiter=self.delimiter, invalid_row_handler=skip_ragged),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        if table.num_rows + len(ragged) <= len(lines):
            raise ValueError("a quote is not closed on this line")
        if ragged:
            count = ragged[0].actual_columns
            raise ValueError(f"it has {count} columns, and the first line has {self.width}")
        return table.slice(0, len(lines))

    def _trimmed(self, columns: list[Any]) -> Any:
        """Join the columns end to end, without the spaces around each cell."""
        chunks = [chunk for column in columns for chunk in column.chunks]
        cells = compute.utf8_trim_whitespace(pa.chunked_array(chunks).combine_chunks())
        if self.delimiter == ";":
            return compute.replace_substring_regex(cells, _DECIMAL_COMMA, r"\1.\2")
        return cells


def is_number(cell: str) -> bool:
    """Tell a cell of data from a column's name."""
    try:
        return not math.isnan(float(_NUMBER_WORDS.get(cell.lower(), cell)))
    except ValueError:
        return False


def _to_floats(cells: Any) -> Floats:
    places = compute.index_in(compute.ascii_lower(cells), pa.array(list(_NUMBER_WORDS)))
    numerals = compute.coalesce(pa.array(list(_NUMBER_WORDS.values())).take(places), cells)
    return np.asarray(numerals.cast(pa.float64()))


def _refuse_thousands_points(lines: Lines) -> None:
    """Refuse 1.234 in a file with decimal commas, where it could also mean 1234."""
    if any(re.search(r"\d,\d", text) for text in lines):
        for position, text in enumerate(lines):
            if found := _THOUSANDS_POINT.search(text):
                raise lines[position:].error(
                    f"{found[0]} is ambiguous, as the file also has decimal commas; "
                    "save it without thousands separators"
                )
