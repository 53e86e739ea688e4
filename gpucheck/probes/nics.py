"""Network interfaces and the main IPv4 routing table."""

import socket
import sys
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path

import psutil

from gpucheck.model.facts import Nic, Route
from gpucheck.probes.sysfs import read_number


def read_nics() -> list[Nic]:
    stats = psutil.net_if_stats()
    return [
        Nic(
            name,
            [
                str(IPv4Interface(f"{address.address}/{address.netmask}"))
                for address in addresses
                if address.family == socket.AF_INET
            ],
            running={"up", "running"} <= set(stats[name].flags.split(",")),
            mtu=stats[name].mtu,
            speed_mbit_s=_speed_mbit_s(name),
        )
        for name, addresses in psutil.net_if_addrs().items()
        if name in stats
    ]


def read_routes() -> list[Route]:
    def address(hexadecimal: str) -> IPv4Address:
        return IPv4Address(int(hexadecimal, 16).to_bytes(4, sys.byteorder))

    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    return [
        Route(str(IPv4Network(f"{address(row[1])}/{address(row[7])}")), row[0], int(row[6]))
        for row in rows
    ]


def _speed_mbit_s(name: str) -> int | None:
    # psutil's figure comes from an ioctl that wraps above 65 Gb/s on older versions.
    return read_number(Path("/sys/class/net", name, "speed")) or None
