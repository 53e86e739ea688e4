"""The one timing loop. It follows nccl-tests' method; docs/benchmark.md describes it."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator

from mpi4py import MPI

from gpucheck.collectives import validation
from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.mpi import gather_numbers
from gpucheck.collectives.patterns import ELEMENT_BYTES
from gpucheck.collectives.table import COLLECTIVES, Call
from gpucheck.model.sweep import Measurement, Row, Sweep
from gpucheck.model.units import MIB, format_size

Announce = Callable[[str, float], None]  # the stage that begins, and the seconds it should take

_MAX_OFFSETS = 4096
_PACING_BYTES = MIB


class Benchmark:
    def __init__(
        self, sweep: Sweep, comm: Communicator, world: MPI.Intracomm, announce: Announce
    ) -> None:
        self._sweep, self._comm, self._world, self._announce = sweep, comm, world, announce
        self._collective = COLLECTIVES[sweep.collective]
        self._seeds = itertools.count()
        self._capacity_bytes = max(sweep.sizes_bytes()[-1], ELEMENT_BYTES)
        self._send = comm.device.allocate(self._capacity_bytes)
        self._receive = comm.device.allocate(self._capacity_bytes)
        self._pace = (1, 0.0)  # the count and seconds of the latest operation

    def rows(self) -> Iterator[Row]:
        self._connect()
        for size_bytes in self._sweep.sizes_bytes():
            count = size_bytes // ELEMENT_BYTES
            yield Row(
                collective=self._collective.name,
                size_bytes=count * ELEMENT_BYTES,
                count=count,
                out_of_place=self._measure(count, in_place=False),
                in_place=self._measure(count, in_place=True),
            )

    def _connect(self) -> None:
        """The first operation opens connections; the second shows how long others will take."""
        self._announce(f"the first {self._collective.name}", 0.0)
        count = max(1, min(self._sweep.min_bytes, _PACING_BYTES) // ELEMENT_BYTES)
        for _ in range(2):
            self._pace = count, self._time_s(self._calls(count, in_place=False), 1)

    def _measure(self, count: int, *, in_place: bool) -> Measurement:
        sweep, size_bytes = self._sweep, count * ELEMENT_BYTES
        untimed = 1 if in_place else 1 + sweep.warmup_iterations
        paced_count, paced_s = self._pace
        self._announce(
            f"{sweep.collective} of {format_size(size_bytes)}",
            paced_s
            * max(1, count / paced_count)
            * (untimed + sweep.iterations + sweep.check_rounds),
        )
        calls = self._calls(count, in_place=in_place)
        self._time_s(calls[:1], untimed)
        own_s = self._time_s(calls, sweep.iterations)
        own_wrong = sum(
            validation.count_wrong(self._comm, self._collective, calls[0], next(self._seeds))
            for _ in range(sweep.check_rounds)
        )

        seconds, wrong = gather_numbers(self._world, [own_s, own_wrong]).T
        self._pace = max(1, count), float(seconds.max())
        algbw_gb_s = size_bytes / float(seconds.mean()) / 1e9
        return Measurement(
            time_us=float(seconds.mean()) * 1e6,
            algbw_gb_s=algbw_gb_s,
            busbw_gb_s=algbw_gb_s * self._collective.bus_factor(self._comm.size),
            wrong=int(wrong.sum()) if sweep.check_rounds else None,
            wrong_ranks=wrong.nonzero()[0].tolist(),
        )

    def _calls(self, count: int, *, in_place: bool) -> list[Call]:
        """Each iteration moves on through the buffers, so that no cache flatters it."""
        stride_bytes = max(1, count) * ELEMENT_BYTES
        offsets = min(self._capacity_bytes // stride_bytes, self._sweep.iterations, _MAX_OFFSETS)
        send = self._receive if in_place else self._send
        return [
            Call(send + shift, self._receive + shift, count)
            for shift in range(0, offsets * stride_bytes, stride_bytes)
        ]

    def _time_s(self, calls: list[Call], iterations: int) -> float:
        """Seconds per operation on this rank: queue them all, then wait once."""
        bound = [self._comm.bind(self._collective, call) for call in calls]
        launches = itertools.islice(itertools.cycle(bound), iterations)
        wait, clock = self._comm.wait, time.perf_counter
        gc.disable()
        self._world.Barrier()
        start = clock()
        for launch in launches:
            launch()
        wait()
        elapsed_s = clock() - start
        gc.enable()
        return elapsed_s / iterations
