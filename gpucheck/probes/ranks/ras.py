"""Asks a job for NCCL's RAS report, which NCCL 2.24 and later serve from one rank on each host."""

import re
import socket
from collections.abc import Mapping

import msgspec

from gpucheck.model.ranks import Ras, RasRank

_DEFAULT_PORT = 28028
_GATHERING_S = 2
_MOST_BYTES = 1 << 26
_MOST_REMARKS = 12
_REMARK = re.compile(r"^(?:#\S+ \S+ )?[A-Z]{4,}$|^  (?:Rank \d|Process \d|\d+ ranks? ).*", re.M)


class _Rank(msgspec.Struct):
    host: str
    pid: int
    collective_counts: dict[str, int] | None = None


class _Communicator(msgspec.Struct):
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Report(msgspec.Struct):
    communicators: list[_Communicator]


def ras_port(env: Mapping[str, str]) -> int:
    port = env.get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    return int(port) if port.isdecimal() else _DEFAULT_PORT


def read_ras(address: tuple[str, int]) -> Ras | None:
    request = f"TIMEOUT {_GATHERING_S}\nSET FORMAT json\nSTATUS\n"
    try:
        with socket.create_connection(address, 2 * _GATHERING_S) as server:
            server.sendall(request.encode())
            with server.makefile("rb") as answer:
                return parse_ras(answer.read(_MOST_BYTES).decode(errors="replace"))
    except OSError:
        return None


def parse_ras(answer: str) -> Ras:
    """An older NCCL refuses the format, and answers in text."""
    try:
        report = msgspec.json.decode(answer[answer.find("{") :], type=_Report)
    except msgspec.DecodeError:
        remarks = _REMARK.findall(answer.partition("\nErrors\n")[2])
        return Ras(remarks=[remark.strip() for remark in remarks[:_MOST_REMARKS]])
    return Ras(
        [
            [RasRank(r.host, r.pid, sum((r.collective_counts or {}).values())) for r in comm.ranks]
            + [RasRank(rank.host, rank.pid) for rank in comm.missing_ranks]
            for comm in report.communicators
        ]
    )
