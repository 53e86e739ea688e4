"""A site's rows, from a CSV or LIBSVM file."""

import io
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from gpucheck.model.errors import InputError
from gpucheck.train.data.lines import Lines, filled_lines, read_bytes
from gpucheck.train.types import Heartbeat, Mask, Values

MAX_FEATURES = 10_000_000
_LINES_AT_ONCE, _CELLS_AT_ONCE = 5000, 10_000_000
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]?[,;\t])")  # and not a cell such as Excel's #N/A


@dataclass
class Rows:
    """One site's share of a file."""

    path: str
    features: Any  # an array from CSV, where NaN is missing; a CSR matrix from LIBSVM
    labels: Values
    line_numbers: list[int]
    checksum: int  # of the whole file
    names: list[str] = field(default_factory=list)  # from a header: the label's, then the features'
    label_column: int = 0
    had_minus_one: bool = False

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.features))

    def refuse(self, is_bad: Mask, why: str) -> None:
        """Raise an error that names the first row for which `is_bad` is true."""
        if is_bad.any():
            raise InputError(f"{self.path}:{self.line_numbers[is_bad.argmax()]}: {why}")

    def has_value(self, test: Callable[[Values], Mask]) -> Mask:
        """Tell for each row whether `test` is true of any of its features."""
        if not self.is_sparse:
            return np.asarray(test(self.features).any(axis=1))
        found, cells = np.zeros(len(self.labels), bool), self.features.tocoo()
        found[cells.row[test(cells.data)]] = True
        return found

    def widen(self, width: int) -> None:
        if self.is_sparse:
            self.features.resize(len(self.labels), width)

    def read_minus_one_as_zero(self) -> None:
        """Relabel two classes that are written -1 and +1, as in LIBSVM's own data sets."""
        if np.isin(self.labels, (-1, 1)).all():
            self.had_minus_one, self.labels = bool((self.labels < 0).any()), self.labels.clip(min=0)


def read_rows(
    path: str, share: slice, label_column: int | str | None, heartbeat: Heartbeat
) -> Rows:
    """Read the rows that `share` selects. The others count only towards the checksum."""
    filled = filled_lines(read_bytes(path), path).numbered
    lines = Lines(path, [line for line in filled if not _COMMENT.match(line[1])])
    if _is_csv(path, lines.first):
        from gpucheck.train.data.csv_rows import CsvRows

        above = next((text for number, text in filled if number + 1 == lines.numbered[0][0]), "")
        table = CsvRows(lines, above.lstrip("# ") if above[:1] == "#" else "", label_column)
        step = min(_LINES_AT_ONCE, 1 + _CELLS_AT_ONCE // table.layout.width)
        rows = _parse(table.lines, share, table.parse, step, table.checksum(), heartbeat)
        rows.names, rows.label_column = table.names, table.label_column
    else:
        checksum = zlib.crc32("".join(lines).encode())
        rows = _parse(lines, share, _parse_libsvm, _LINES_AT_ONCE, checksum, heartbeat)
    rows.refuse(~np.isfinite(rows.labels), "its label is missing or infinite")
    rows.refuse(rows.has_value(np.isinf), "a value is infinite, or too large for 32 bits")
    return rows


def _is_csv(path: str, first_line: str) -> bool:
    row = first_line.removeprefix("#").partition("#")[0].strip()
    has_cells = "," in row or ";" in row or ("\t" in row and ":" not in row)
    return has_cells or path.lower().endswith((".csv", ".tsv"))


def _parse(
    lines: Lines,
    share: slice,
    parser: Callable[[list[str]], tuple[Any, Values]],
    step: int,
    checksum: int,
    heartbeat: Heartbeat,
) -> Rows:
    """Parse `step` lines at a time, so that a long file does not look like a hang."""
    if not lines:
        raise InputError(f"{lines.path} has no rows")
    numbers, parts = lines[share].numbers, []
    parsed = lines[share] or lines[:1]  # a site with no share still needs the file's width
    for start in range(0, len(parsed), step):
        with np.errstate(over="ignore"):
            parts.append(parsed[start : start + step].parse(parser))
        heartbeat()
    features, labels = _stack([part[0] for part in parts]), np.concatenate([p[1] for p in parts])
    return Rows(lines.path, features[: len(numbers)], labels[: len(numbers)], numbers, checksum)


def _parse_libsvm(lines: list[str]) -> tuple[Any, Values]:
    from sklearn.datasets import load_svmlight_file

    try:
        data = io.BytesIO("\n".join(lines).encode())
        features, labels = load_svmlight_file(data, dtype=np.float32, zero_based=True)
    except ValueError as error:
        why = str(error).replace(": b'", ": '")
        raise ValueError(f"expected LABEL INDEX:VALUE ..., but: {why}") from None
    if features.shape[1] > MAX_FEATURES:
        raise ValueError(f"a feature's number is not below the limit of {MAX_FEATURES:,}")
    return features, labels.astype(np.float32)


def _stack(parts: list[Any]) -> Any:
    if not scipy.sparse.issparse(parts[0]):
        return np.concatenate(parts)
    width = max(part.shape[1] for part in parts)
    for part in parts:
        part.resize(part.shape[0], width)
    return scipy.sparse.vstack(parts, format="csr")
