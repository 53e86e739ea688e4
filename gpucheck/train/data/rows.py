"""A site's rows, from a CSV or LIBSVM file."""

import csv
import io
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gpucheck.model.errors import InputError
from gpucheck.model.spelling import nearest
from gpucheck.train.arrays import Indices, Mask

MAX_FEATURES = 10_000_000
_LINES_AT_ONCE = 5000
_LABEL_NAMES = ("label", "target", "class")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]?,)")  # and not a cell such as Excel's #N/A
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "?")

Values = NDArray[np.float32]
Parse = Callable[[list[str]], tuple[Any, Values]]  # features, labels


class Share(NamedTuple):
    """Every `of`-th row, from row `first` on."""

    first: int = 0
    of: int = 1


@dataclass
class Rows:
    path: str
    features: Any  # an array from CSV, where NaN is missing; a CSR matrix from LIBSVM
    labels: Values
    lines: Indices
    checksum: int  # of the whole file
    names: list[str] = field(default_factory=list)  # from a header: the label's, then the features'
    label_column: int = 0
    had_minus_one: bool = False

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.features))

    def refuse(self, is_bad: Mask, why: str) -> None:
        if is_bad.any():
            raise InputError(f"{self.path}:{self.lines[is_bad.argmax()]}: {why}")

    def has_value(self, test: Callable[[Values], Mask]) -> Mask:
        if not self.is_sparse:
            return np.asarray(test(self.features).any(axis=1))
        found, cells = np.zeros(len(self.labels), bool), self.features.tocoo()
        found[cells.row[test(cells.data)]] = True
        return found

    def widen(self, width: int) -> None:
        if self.is_sparse:
            self.features.resize(len(self.labels), width)

    def read_minus_one_as_zero(self) -> None:
        """For two classes, which LIBSVM's own data sets call -1 and +1."""
        if np.isin(self.labels, (-1, 1)).all():
            self.had_minus_one, self.labels = bool((self.labels < 0).any()), self.labels.clip(min=0)


def read_rows(
    path: str, share: Share, label_column: int | str | None, beat: Callable[[], object]
) -> Rows:
    lines = _read_lines(path)
    filled = [number for number, line in enumerate(lines, 1) if line.strip(" \t,;")]
    numbers = [number for number in filled if not _COMMENT.match(lines[number - 1])]
    columns, checksum = None, 0
    if numbers and _is_csv(path, lines[numbers[0] - 1]):
        lines = _with_commas(lines, lines[numbers[0] - 1])
        first = _first_csv_line(lines, numbers[0])
        columns = _Columns(lines[first - 1].lstrip("# "), label_column, f"{path}:{first}")
        numbers = [number for number in numbers if number != first or not columns.names]
        checksum = zlib.crc32(f"{columns.names} {columns.label}".encode())
    if not numbers:
        raise InputError(f"{path} has no rows")
    for number in numbers:
        checksum = zlib.crc32(lines[number - 1].encode(), checksum)

    parse: Parse = partial(_parse_csv, columns) if columns else _parse_libsvm
    own, parts = numbers[share.first :: share.of], []
    # A site with no share still needs the file's width.
    for start in range(0, len(parsed := own or numbers[:1]), _LINES_AT_ONCE):
        parts.append(_parse_or_locate(parse, path, lines, parsed[start : start + _LINES_AT_ONCE]))
        beat()
    features, labels = _stack([part[0] for part in parts]), np.concatenate([p[1] for p in parts])
    count = len(own)
    rows = Rows(path, features[:count], labels[:count], np.array(own, np.int64), checksum)
    if columns:
        rows.names, rows.label_column = columns.names, columns.label
    rows.refuse(~np.isfinite(rows.labels), "its label is missing or infinite")
    rows.refuse(rows.has_value(np.isinf), "a value is infinite, or too large for 32 bits")
    return rows


class _Columns:
    def __init__(self, first_line: str, label: int | str | None, where: str) -> None:
        cells = [cell.strip() for cell in next(csv.reader([first_line], skipinitialspace=True))]
        self.count = len(cells)
        if self.count < 2:
            raise InputError(f"{where}: expected a label and features, with commas between")
        usual = [cell for cell in cells if cell.lower() in _LABEL_NAMES]
        # Among other columns, y is more likely a coordinate.
        usual = usual or [cell for cell in (cells[0], cells[-1]) if cell.lower() == "y"]
        is_numbered = self.count > 3 and cells == list(map(str, range(self.count)))  # by pandas
        is_named = bool(usual) or isinstance(label, str) or not any(map(_is_number, cells))
        has_header = is_named or is_numbered
        if label is None and has_header and len(usual) != 1:
            raise InputError(f"{where}: which of {_some(cells)} is the label? Set label_column")
        label = label if label is not None else usual[0] if has_header else 0
        if isinstance(label, str) and label not in cells:
            raise InputError(f"{where}: there is no column {label}{nearest(label, cells)}")
        if isinstance(label, int) and not -self.count <= label < self.count:
            raise InputError(f"{where}: label_column is {label}, of {self.count} columns from 0")
        self.label = cells.index(label) if isinstance(label, str) else label % self.count
        # A column with no name is the row number that pandas and R write.
        self.features = [
            i for i, cell in enumerate(cells) if i != self.label and (cell or not has_header)
        ]
        self.names = [cells[i] for i in (self.label, *self.features)] if has_header else []
        if not self.features or len(set(self.names)) < len(self.names):
            raise InputError(f"{where}: expected features, each with a name of its own")


def _read_lines(path: str) -> list[str]:
    try:
        return Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text") from None


def _first_csv_line(lines: list[str], first_row: int) -> int:
    """numpy.savetxt writes the header as a comment."""
    above, row = lines[first_row - 2] if first_row > 1 else "", lines[first_row - 1]
    is_like_it = above.startswith("#") and above.count(",") == row.count(",") > 0
    return first_row - (is_like_it and any(map(_is_number, row.split(","))))


def _is_csv(path: str, first_line: str) -> bool:
    row = first_line.partition("#")[0].strip()
    has_cells = "," in row or ";" in row or ("\t" in row and ":" not in row)
    return has_cells or path.lower().endswith((".csv", ".tsv"))


def _with_commas(lines: list[str], first_line: str) -> list[str]:
    """Spreadsheets put semicolons between cells where a comma is the decimal mark."""
    bare = re.sub(r'"[^"]*"', "", first_line)
    if ";" in bare:
        return [line.replace(",", ".").replace(";", ",") for line in lines]
    is_tabbed = "\t" in bare and "," not in bare
    return [line.replace("\t", ",") for line in lines] if is_tabbed else lines


def _parse_or_locate(
    parse: Parse, path: str, lines: list[str], numbers: list[int]
) -> tuple[Any, Values]:
    """The libraries do not say which line of the file is bad, so the halves are tried in turn."""
    try:
        with np.errstate(over="ignore"):
            return parse([lines[number - 1] for number in numbers])
    except (ValueError, OverflowError) as error:
        if len(numbers) > 1:
            _parse_or_locate(parse, path, lines, numbers[: len(numbers) // 2])
            _parse_or_locate(parse, path, lines, numbers[len(numbers) // 2 :])
        why = re.sub(r" at row \d+|(?<=: )b(?=')", "", str(error))[:200]
        raise InputError(f"{path}:{numbers[0]}: {why}") from None


def _parse_libsvm(lines: list[str]) -> tuple[Any, Values]:
    from sklearn.datasets import load_svmlight_file

    try:
        data = io.BytesIO("\n".join(lines).encode())
        features, labels = load_svmlight_file(data, dtype=np.float32, zero_based=True)
    except ValueError as error:
        raise ValueError(f"expected LABEL INDEX:VALUE ..., but: {error}") from None
    if features.shape[1] > MAX_FEATURES:
        raise ValueError(f"a feature's number is not below the limit of {MAX_FEATURES:,}")
    return features, labels.astype(np.float32)


def _parse_csv(columns: _Columns, lines: list[str]) -> tuple[Any, Values]:
    table = np.loadtxt(
        lines, np.float32, delimiter=",", quotechar='"', comments=None, converters=_number, ndmin=2
    )
    if table.shape != (len(lines), columns.count):
        raise ValueError(f"it has {table.shape[1]} columns, and the first line has {columns.count}")
    return table[:, columns.features], table[:, columns.label]


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        word = cell.strip().lower()
        return math.nan if word in _MISSING else float(("false", "true").index(word))


def _is_number(cell: str) -> bool:
    try:
        return not math.isnan(_number(cell))
    except ValueError:
        return False


def _stack(parts: list[Any]) -> Any:
    if not scipy.sparse.issparse(parts[0]):
        return np.concatenate(parts)
    width = max(part.shape[1] for part in parts)
    for part in parts:
        part.resize(part.shape[0], width)
    return scipy.sparse.vstack(parts, format="csr")


def _some(names: list[str]) -> str:
    return ", ".join(name[:40] for name in names[:8]) + ", ..." * (len(names) > 8)
