"""The lines of a data file, which keep their numbers so that an error can name one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gpucheck.model.errors import InputError

Parsed = TypeVar("Parsed")


@dataclass
class Lines:
    path: str
    numbered: list[tuple[int, str]]  # counted from 1

    def __len__(self) -> int:
        return len(self.numbered)

    def __iter__(self) -> Iterator[str]:
        return (text for _, text in self.numbered)

    def __getitem__(self, part: slice) -> "Lines":
        return Lines(self.path, self.numbered[part])

    @property
    def numbers(self) -> list[int]:
        return [number for number, _ in self.numbered]

    @property
    def first(self) -> str:
        if not self.numbered:
            raise InputError(f"{self.path} has no rows")
        return self.numbered[0][1]

    def error(self, why: str) -> InputError:
        """Make an error about the first of these lines."""
        return InputError(f"{self.path}:{self.numbered[0][0]}: {why}")

    def parse(self, parser: Callable[[list[str]], Parsed]) -> Parsed:
        """Run `parser` on the lines. If it fails, find the first bad line by bisection."""
        try:
            return parser(list(self))
        except (ValueError, OverflowError) as error:
            if middle := len(self) // 2:
                self[:middle].parse(parser)
                self[middle:].parse(parser)
            raise self.error(str(error)[:200]) from None


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def filled_lines(data: bytes, path: str) -> Lines:
    """Split a file into lines, and leave out those that are blank or have only empty cells."""
    numbered = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            numbered.append((number, line.decode().removeprefix("\ufeff")))
        except UnicodeDecodeError:
            raise InputError(f"{path}:{number}: this is not UTF-8 text") from None
    return Lines(path, [(number, text) for number, text in numbered if text.strip(' \t,;"')])
