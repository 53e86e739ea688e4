"""Client maps and device profiles, which are either a pickle or CSV.

The published files have no extension, so the content decides which.
"""

from collections.abc import Sequence
from typing import Any

from gpucheck.model.errors import InputError
from gpucheck.train.data.lines import filled_lines, read_bytes
from gpucheck.train.data.pickles import unpickle_dict

_PICKLE_STARTS = (b"\x80", b"(d", b"}")

TextRows = list[tuple[int, list[str]]]  # each with its line number; the header is left out


def read_table(path: str, columns: int, names: Sequence[str] = ()) -> dict[Any, Any] | TextRows:
    """Read a table of `columns` or more, whose first column is an id.

    If the header has all of `names`, their columns follow the id in that order.
    """
    data = read_bytes(path)
    if data.startswith(_PICKLE_STARTS):
        return unpickle_dict(data, path)
    from gpucheck.train.data.csv_cells import CsvLayout, is_number

    lines = filled_lines(data, path)
    layout = CsvLayout(lines, columns)
    rows = list(zip(lines.numbers, lines.parse(layout.texts), strict=True))
    if is_number(layout.first_row[0]) or is_number(layout.first_row[-1]):
        return rows
    if len(rows) == 1:
        raise InputError(f"{path} has no rows")
    header = [name.lower() for name in layout.first_row]
    order = list(range(header[:2] == ["", "client_id"], len(header)))  # without pandas' row number
    if names and set(names) < set(header):
        ids = [position for position in order if header[position] not in names]
        order = [min(ids, key=lambda position: not header[position]), *map(header.index, names)]
    return [(number, [row[position] for position in order]) for number, row in rows[1:]]
