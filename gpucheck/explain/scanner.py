"""Finds the lines of a log that match a signature, in bounded time and memory."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpucheck.explain import catalogue
from gpucheck.explain.catalogue import Signature
from gpucheck.explain.origin import Origin, origin_of, split_speakers

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]")
_EXCEPTION = re.compile(r"(Error|Exception)\b")
_REACH_BYTES = 2000  # of a long line, on each side of a match
_LONGEST_CARRY_BYTES = _TAIL_BYTES = 1 << 16
_QUOTED_CHARACTERS = 400
_MOST_FACTS, _MOST_OTHERS = 10_000, 1000  # of one signature
# A signature that has said nothing new for this many lines is dropped until near the end.
_MOST_REPEATS = 2000
_VAGUE = ("error", "doubt")


@dataclass(slots=True, eq=False)
class Sighting:
    """A line of a log that matches a signature."""

    signature: Signature
    groups: dict[str, str]
    origin: Origin
    file: str
    number: int  # in its file
    last_number: int  # that of its last repeat
    text: str
    order: int  # among the sightings of all the files

    @property
    def value(self) -> str:
        return self.groups.get("value", "")

    @property
    def quote(self) -> str:
        return f"{self.file}:{self.number}: {self.text}"


class Scanner:
    def __init__(self) -> None:
        self.sightings: list[Sighting] = []
        self.last_lines: dict[str, str] = {}  # by file
        self._counts: Counter[Signature] = Counter()

    def scan(self, file: str, chunks: Iterable[bytes], first_line: int = 1) -> None:
        self._file, tail = file, b""
        self._seen: dict[object, Sighting] = {}
        self._shields: dict[Origin, int] = {}  # by speaker, the last line that is excused
        self._repeats: Counter[str] = Counter()
        self._retired: frozenset[str] = frozenset()
        for block in _blocks(chunks):
            self._scan_block(block, first_line)
            first_line += block.count(b"\n")
            tail = (tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if self._retired:  # how a log ends matters most, so that is read in full
            self._retired, self._repeats, self._shields = frozenset(), Counter(), {}
            whole_lines = tail[tail.find(b"\n") + 1 :]
            self._scan_block(whole_lines, first_line - whole_lines.count(b"\n"))
        if last := tail.rstrip()[-_REACH_BYTES:].splitlines()[-1:]:
            self.last_lines[file] = last[0].decode(errors="replace")

    def _scan_block(self, block: bytes, line: int) -> None:
        position = counted_to = 0
        while found := catalogue.finder(self._retired).search(block, position):
            # A pattern may take in the end of the line before, or after.
            at = found.start() + block.startswith((b"\n", b"\r"), found.start())
            start, end = _line_around(block, at)
            line += block.count(b"\n", counted_to, start)
            for piece in split_speakers(block[start:end]):
                self._read(piece, line, at - start)
            position, counted_to = max(end, at + 1), start

    def _read(self, piece: bytes, line: int, match_offset: int) -> None:
        matches, outranked = catalogue.match_all(piece)
        if not matches:
            return
        text = piece.decode(errors="replace").rstrip()
        origin = origin_of(text)
        for signature, groups in matches:
            if self._is_excused(signature, origin, text, line):
                continue
            if signature.role not in ("harmless", "noise", "fact"):
                for other in outranked:  # or each repeat would still stop the search
                    self._count_repeat(other)
            quoted, order = _excerpt(text, match_offset), len(self.sightings)
            self._keep(Sighting(signature, groups, origin, self._file, line, line, quoted, order))

    def _is_excused(self, signature: Signature, origin: Origin, text: str, line: int) -> bool:
        """Whether a vague error is only part of a harmless message, such as its traceback."""
        speaker = origin._replace(label=None)
        if signature.shields_lines:
            self._shields[speaker] = line + signature.shields_lines
        if signature.role in _VAGUE and " NCCL INFO " in text:
            return True
        if line > self._shields.get(speaker, 0):
            return False
        if signature.role == "error" and _EXCEPTION.search(text):  # the end of that traceback
            del self._shields[speaker]
            return True
        return signature.role == "doubt" or (signature.role == "aftermath" and "Traceback" in text)

    def _keep(self, new: Sighting) -> None:
        signature = new.signature
        is_vague = signature.role in (*_VAGUE, "aftermath")
        wording = re.sub(r"\d+", "", new.text) if is_vague else ""
        key: object = signature, new.origin, wording, *new.groups.values()
        limit = _MOST_FACTS if signature.role == "fact" else _MOST_OTHERS
        if is_over := key not in self._seen and self._counts[signature] >= limit:
            key = signature  # one more for each file: its latest
        if (earlier := self._seen.setdefault(key, new)) is new:
            self.sightings.append(new)
            self._counts[signature] += 1
            self._repeats[signature.name] = 0
            return
        if is_over:
            earlier.groups, earlier.origin = new.groups, new.origin
            earlier.number, earlier.text = new.number, new.text
        earlier.last_number = max(earlier.last_number, new.number)
        self._count_repeat(signature)

    def _count_repeat(self, signature: Signature) -> None:
        self._repeats[signature.name] += 1
        if self._repeats[signature.name] == _MOST_REPEATS and not signature.shields_lines:
            self._retired |= {signature.name}


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cut the log into blocks of whole lines. A very long line comes in overlapping parts."""
    carry = b""
    for chunk in chunks:
        data = carry + chunk.replace(b"\0", b"")  # a crash on NFS leaves runs of zeros
        end = data.rfind(b"\n") + 1
        if len(data) - end > _LONGEST_CARRY_BYTES:
            yield _plain(data)
            carry = data[-_REACH_BYTES:]
        else:
            yield _plain(data[:end])
            carry = data[end:]
    yield _plain(carry)


def _plain(data: bytes) -> bytes:
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def _line_around(block: bytes, at: int) -> tuple[int, int]:
    """Find the line's start and end. A progress bar's carriage return ends a line too."""
    low, high = max(0, at - _REACH_BYTES), min(len(block), at + _REACH_BYTES)
    start = max(low, block.rfind(b"\n", low, at) + 1)
    start = max(start, block.rfind(b"\r", start, at) + 1)
    end = high if (end := block.find(b"\n", at, high)) < 0 else end
    return start, end if (bar := block.find(b"\r", at, end)) < 0 else bar


def _excerpt(text: str, match_offset: int) -> str:
    if len(text) <= _QUOTED_CHARACTERS:
        return text.strip()
    start = max(0, min(match_offset - _QUOTED_CHARACTERS // 3, len(text) - _QUOTED_CHARACTERS))
    end = start + _QUOTED_CHARACTERS
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
