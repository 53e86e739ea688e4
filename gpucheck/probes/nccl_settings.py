"""NCCL's settings, from its files and the environment. Any of them might hold a secret."""

import hmac
import os
import re
from pathlib import Path

from gpucheck.probes.sysfs import read_text

# Only these are reported as they are. A check that reads a setting's value needs it listed here.
_HARMLESS = re.compile(
    "NCCL_(ALGO|PROTO|BUFFSIZE|NTHREADS|CROSS_NIC|(MIN|MAX)_(NCHANNELS|CTAS)|DEBUG|DEBUG_SUBSYS"
    "|NET|NET_GDR_(LEVEL|READ)|SOCKET_(IFNAME|FAMILY|NTHREADS)|NSOCKS_PERTHREAD|OOB_NET_IFNAME"
    "|IB_(HCA|GID_INDEX|TIMEOUT|RETRY_CNT|SL|TC|QPS_PER_CONNECTION|ADAPTIVE_ROUTING)|P2P_LEVEL"
    "|(IB|P2P|SHM|PXN)_DISABLE|(COLLNET|CUMEM|CUMEM_HOST|DMABUF|MNNVL|NVLS)_ENABLE|VERSION"
    "|IB_(ADDR_FAMILY|MERGE_NICS|SUBNET_AWARE_ROUTING)|FASTRAK_IFNAME)"
)


def read_nccl_settings() -> dict[str, str]:
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    text = "\n".join(read_text(Path(name)) for name in ("/etc/nccl.conf", users_file))
    settings = dict(re.findall(r"^(NCCL_\w+)=(.*)", text, re.MULTILINE))
    return settings | {
        name: value for name, value in os.environ.items() if name.startswith("NCCL_")
    }


def hide_secrets(settings: dict[str, str], salt: str) -> dict[str, str]:
    """Put a digest in place of each value that is not known to be harmless.

    The hosts of a run share the salt, so their digests can be compared. No report holds it, so a
    guess at a value cannot be tested against one.
    """
    hidden = {}
    for name, value in settings.items():
        if value and not _HARMLESS.fullmatch(name):
            digest = hmac.digest(salt.encode(), os.fsencode(f"{name}={value}"), "sha256")
            hidden[name] = f"hidden:{digest[:4].hex()}"
    return settings | hidden
