"""The lab as a test inside it sees it. lab.sh describes the scenarios."""

import os
import shutil
import subprocess
import sys
import time
import uuid
import zlib
from pathlib import Path

import psutil

from tests import running
from tests.doubles.build import SITE

_BUSES = (0x02, 0x03, 0x82, 0x83, 0x84, 0x85, 0xA1, 0xA2)


class Lab:
    def __init__(self):
        self.folder = Path(os.environ["LAB_DIR"])
        self.hosts = os.environ["LAB_HOSTS"].split()
        self.hostfile = Path(os.environ["LAB_HOSTFILE"])
        self.flags = []
        self._own_pids = set(psutil.pids())
        # The machine's own GPUs, if it has any, must not show in the lab.
        for host in self.hosts:
            self._add_pci_device(host, "0000:00:00.0", "0x8086", "0x060000", "host-bridge")
            self.admin(host, f"mount --bind {self._pci(host)} /sys/bus/pci/devices")

    def admin(self, place, command):
        subprocess.run(["lab-admin", place, command], check=True)

    def drop_incoming(self, host, match=""):
        chain = "add chain inet lab in { type filter hook input priority 0; }"
        self.admin(host, f"nft 'add table inet lab; {chain}; add rule inet lab in {match} drop'")

    def list_hosts(self, *lines):
        self.hostfile.write_text("\n".join(lines))

    def list_by_data_address(self):
        self.list_hosts(*(f"198.18.3.{11 + i}" for i in range(len(self.hosts))))

    def give_gpus(self, host, faults, *, nccl=23207, init_status=0, capability=86):
        """A card for each word of `faults` (see nvml.c); gives the UUIDs of those marked ok."""
        lines, healthy = [f"{init_status} 13000"], []
        for bus, fault in zip(_BUSES, faults.split(), strict=False):
            # With zero bytes, which CuPy's own copy of a UUID would stop at.
            identity = f"GPU-{uuid.UUID(int=zlib.crc32(host.encode()) << 96 | bus)}"
            healthy += [identity] * (fault == "ok")
            self._add_pci_device(host, f"0000:{bus:02x}:00.0", "0x10de", "0x030000", "nvidia")
            if fault != "absent":
                lines.append(
                    f"{identity} 00000000:{bus:02X}:00.0 {capability} {fault} NVIDIA TITAN Xp"
                )
        (self.folder / "lib" / f"{host}.gpus").write_text("\n".join(lines) + "\n")
        (self.folder / "lib" / f"{host}.nccl").write_text(str(nccl))
        self.flags = ["--env", f"PYTHONPATH={SITE}"]
        return healthy

    def give_rdma_port(self, host, state, rate):
        """sysfs takes no new folder, so /sys/class is replaced by one that keeps the NICs."""
        port = "/sys/class/infiniband/mlx5_0/ports/1"
        self.admin(
            host,
            "cp -a /sys/class/net /run/tmp/; mount -t tmpfs class /sys/class; "
            f"mv /run/tmp/net /sys/class/; mkdir -p {port}; "
            f"echo '{state}' >{port}/state; echo '{rate}' >{port}/rate",
        )

    def python_that_differs_on(self, host, shell):
        """A --python that first runs `shell` on one host."""
        wrapper = self.folder / "bin" / "python-wrapper"
        on_host = f'if [ "$(hostname)" = {host} ]; then {shell}; fi'
        wrapper.write_text(f'#!/bin/sh\n{on_host}\nexec {sys.executable} "$@"')
        wrapper.chmod(0o755)
        return wrapper

    def start(self, *arguments, env=None, as_json=True):
        flags = ["--hostfile", self.hostfile, *self.flags, *["--json"] * as_json]
        return running.start(*arguments, *flags, env=env)

    def run(self, *arguments, **settings):
        return running.finish(self.start(*arguments, **settings))

    def process_on(self, host, word):
        """The process on `host` with `word` in its command line, waiting for there to be one."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            for process in self._processes():
                words = [Path(part).name for part in process.info["cmdline"][:5]]
                if word in words and self._host_of(process) == host:
                    return process
            time.sleep(0.05)
        raise AssertionError(f"no {word} on {host}")

    def assert_no_process(self):
        """sshd aside, which on a host that was cut off waits for its own timeout."""
        deadline = time.monotonic() + 2
        while (left := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert [process.info["cmdline"] for process in left] == []

    def assert_clean(self):
        self.assert_no_process()
        for host in self.hosts:
            self.admin(
                host, 'left=$(find /dev/shm /run/tmp -mindepth 1); echo $left; test -z "$left"'
            )

    def _processes(self):
        return [
            process
            for process in psutil.process_iter(["cmdline", "name"])
            if process.pid not in self._own_pids
            and process.info["cmdline"]
            and not process.info["name"].startswith("sshd")
        ]

    def _host_of(self, process):
        try:
            namespace = Path(f"/proc/{process.pid}/ns/net").stat().st_ino
        except OSError:
            return None
        return next(h for h in self.hosts if Path("/run/netns", h).stat().st_ino == namespace)

    def _pci(self, host):
        return self.folder / "host" / host / "pci"

    def _add_pci_device(self, host, address, vendor, device_class, driver):
        device = self._pci(host) / address
        shutil.rmtree(device, ignore_errors=True)
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{device_class}\n")
        (device / "driver").symlink_to(f"../../drivers/{driver}")
