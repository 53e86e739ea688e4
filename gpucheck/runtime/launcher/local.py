"""Whether a listed host is the one that gpucheck runs on, which needs no ssh."""

import contextlib
import getpass
import socket
import threading
from functools import cache

import psutil

from gpucheck.model.hostfile import HostEntry

_LOOKUP_TIMEOUT_S = 1.0
_LOOPBACK = "127.0.0.1"


def local_address(entry: HostEntry) -> str | None:
    """The address of this host that `entry` stands for; None if ssh is needed to get there."""
    if entry.port not in (None, 22) or (entry.user and entry.user != getpass.getuser()):
        return None
    address = _resolve(entry.name)
    if address and (address in _own_addresses() or address.startswith("127.")):
        return address
    hostname = socket.gethostname().lower()
    own_names = ("localhost", "::1", hostname, hostname.partition(".")[0])
    return _LOOPBACK if entry.name.lower() in own_names else None


def _resolve(name: str) -> str | None:
    found: list[str] = []

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            found.append(socket.gethostbyname(name))

    # In a thread, since a dead name server must not hold up an alias that only ssh knows.
    lookup = threading.Thread(target=look_up, daemon=True)
    lookup.start()
    lookup.join(_LOOKUP_TIMEOUT_S)
    return found[0] if found else None


@cache
def _own_addresses() -> set[str]:
    return {own.address for addresses in psutil.net_if_addrs().values() for own in addresses}
