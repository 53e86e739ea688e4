"""A run against a stored one. A regression is a slowdown that noise does not explain."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from statistics import median

from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.performance import Baseline
from gpucheck.model.plan import Backend, Plan
from gpucheck.model.sweep import Case, Row
from gpucheck.model.units import counted, format_size

# A whole run can be this much slower by chance, which no scatter within it would show.
_LEAST_SLOWDOWN: dict[Backend, float] = {"nccl": 1.1, "mpi": 1.5}
_NOISE_MULTIPLE = 3
_SIZES_IN_A_ROW = 3

_Times = defaultdict[tuple[Case, int], list[tuple[float, float]]]  # both placements, each cycle


def require_comparable(baseline: Baseline, plan: Plan, collective: str) -> None:
    if baseline.plan is None or not any(row.collective == collective for row in baseline.results):
        raise InputError(f"--baseline: that report has no {collective} results")
    if (baseline.plan.backend, baseline.plan.ranks) != (plan.backend, plan.ranks):
        raise InputError(
            f"--baseline: it has {counted(baseline.plan.ranks, 'rank')} over "
            f"{baseline.plan.backend}, and this plan has {plan.ranks} over {plan.backend}"
        )


def check_baseline(rows: list[Row], baseline: Baseline, backend: Backend) -> Iterator[Finding]:
    now = _times(rows)
    before = _times([row for row in baseline.results if row.collective == rows[0].collective])
    shared = [key for key in now if key in before]
    if not shared:
        summary = "the baseline shares no size, type, reduction and root with this run"
        yield Finding(Cause.REGRESSION, "unknown", [], summary, fix="Give the baseline's flags")
        return

    # Per placement, the best time now over the usual time before.
    slowdowns = {
        key: [
            min(times[placement] for times in now[key])
            / median(times[placement] for times in before[key])
            for placement in (0, 1)
        ]
        for key in shared
    }
    # The two placements should change alike; how far they disagree is the noise.
    noise = median(abs(math.log(first / second)) for first, second in slowdowns.values())
    threshold = _LEAST_SLOWDOWN[backend] * math.exp(_NOISE_MULTIPLE * noise / math.sqrt(2))

    evidence = []
    for case, keys in groupby(shared, key=lambda key: key[0]):
        by_size = {size: min(slowdowns[case, size]) for _, size in keys}
        for is_slow, run in groupby(by_size, key=lambda size: by_size[size] > threshold):
            sizes = list(run)
            # The largest size stands alone, since it is the steadiest and shows the bandwidth.
            if is_slow and (len(sizes) >= _SIZES_IN_A_ROW or sizes[-1] == max(by_size)):
                span = " to ".join(dict.fromkeys(map(format_size, (sizes[0], sizes[-1]))))
                factor = median(by_size[size] for size in sizes)
                evidence.append(f"{case.dtype}, {span}: {factor:.2f} times the baseline's time")
    allowed = f"noise allows {threshold:.2f} times its time"
    if evidence:
        fix = "Compare the two reports' hosts, versions and transports"
        summary = f"this run is slower than the baseline; {allowed}"
        yield Finding(Cause.REGRESSION, "fail", [], summary, evidence[:8], fix)
    else:
        summary = f"no regression from the baseline in {counted(len(shared), 'row')}; {allowed}"
        yield Finding(Cause.REGRESSION, "pass", [], summary)


def _times(rows: list[Row]) -> _Times:
    times: _Times = defaultdict(list)
    for row in rows:
        pair = row.out_of_place.time_us, row.in_place.time_us
        if row.size_bytes and min(pair) > 0:
            times[row.case, row.size_bytes].append(pair)
    return times
