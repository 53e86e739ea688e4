"""The ways to reach a host, a file each."""

from gpucheck.model.hostfile import HostEntry
from gpucheck.model.options import Options
from gpucheck.runtime.launcher.transports.base import Transport
from gpucheck.runtime.launcher.transports.local import Local
from gpucheck.runtime.launcher.transports.srun import Srun
from gpucheck.runtime.launcher.transports.ssh import Ssh


def choose_transport(entry: HostEntry, options: Options, *, is_this_host: bool) -> Transport:
    if options.allocation and entry.label in options.allocation.nodes:
        return Srun(options.allocation, entry.name, is_this_host=is_this_host)
    return Local() if is_this_host else Ssh(entry, options.ssh_key)
