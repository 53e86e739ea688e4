"""The bandwidth measured across the lab's shaped link, over what that link allows."""

import json
import os
import statistics
import sys

from measuring import GPUCHECK, in_lab, run

SHAPED_GB_S = 100e6 / 8 / 1e9
PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame, which is what the shaper counts


def measure(collective: str) -> None:
    flags = ["--hostfile", os.environ["LAB_HOSTFILE"], "--interface", "data0", "--json"]
    report = json.loads(
        run(*GPUCHECK, collective, "-b", "8M", "-e", "8M", "-n", "3", "-N", "3", *flags)
    )
    gb_s = statistics.median(row["out_of_place"]["busbw_gb_s"] for row in report["results"])
    share = gb_s / (SHAPED_GB_S * PAYLOAD_SHARE)
    print(f"{collective}, {report['plan']['ranks']} hosts: {share:.2f} x the link", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for hosts, collective in (
            (2, "allreduce"),
            (3, "allreduce"),
            (4, "allreduce"),
            (4, "broadcast"),
        ):
            in_lab("slow", hosts, collective)
