"""What mpirun starts: one rank, which binds its GPU, opens a communicator and runs the job."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from gpucheck.runtime import messages
from gpucheck.runtime.errors import describe

if TYPE_CHECKING:
    from mpi4py import MPI

    from gpucheck.collectives.communicator import Communicator

Emit = Callable[[messages.RankEvent], None]

# Two buffers, and as much again for the library's own use.
_MEMORY_PER_BYTE = 4


def main() -> None:
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(f"\0{os.environ[messages.RANK_SOCKET_VARIABLE]}")

    def emit(event: messages.RankEvent) -> None:
        agent.sendall(msgspec.json.encode(event) + b"\n")

    def exit_with_agent() -> None:
        with contextlib.suppress(OSError):
            agent.recv(1)
        os._exit(1)

    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    emit(messages.Joined(rank))
    job = msgspec.json.decode(agent.makefile("rb").readline(), type=messages.Job)
    threading.Thread(target=exit_with_agent, daemon=True).start()
    try:
        _run(job, rank, emit)
    except Exception as error:
        emit(messages.Failed(describe(error)))
    else:
        emit(messages.Finished())
    # The agent ends the job. A rank that left first would set off errors in the others, and
    # those would bury its own.
    threading.Event().wait()


def _run(job: messages.Job, rank: int, emit: Emit) -> None:
    emit(messages.Step("MPI start-up"))
    os.environ["OMPI_MCA_btl_vader_backing_directory"] = os.environ[
        messages.SEGMENT_FOLDER_VARIABLE
    ]
    # NumPy's BLAS would start a thread per core in every rank.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (rank, job.world_size) or rank not in job.gpus:
        raise RuntimeError(
            f"this is rank {world.rank} in an MPI world of {world.size}; "
            f"planned were ranks {list(job.gpus)} of {job.world_size}"
        )
    if job.backend == "mpi":
        from gpucheck.collectives.mpi import MpiCommunicator

        _benchmark(job, MpiCommunicator(world), world, emit)
        return

    emit(messages.Step("CUDA start-up"))
    from gpucheck.collectives import nccl
    from gpucheck.device.cuda import CudaDevice

    with nccl.explained_errors():
        device = CudaDevice(str(job.gpus[rank]))
        emit(messages.Step("NCCL start-up"))
        unique_id = bytearray(nccl.new_unique_id() if rank == 0 else nccl.UNIQUE_ID_BYTES)
        world.Bcast(unique_id)
        comm = nccl.NcclCommunicator(device, world.size, rank, bytes(unique_id))
        _kept_open.append(comm)
        _benchmark(job, comm, world, emit)


def _benchmark(job: messages.Job, comm: "Communicator", world: "MPI.Intracomm", emit: Emit) -> None:
    from gpucheck.collectives.mpi import gather_numbers
    from gpucheck.collectives.timing import Benchmark

    emit(messages.Step("allocating buffers"))
    sweep = job.sweep
    own_bytes = comm.device.free_bytes() // job.ranks_sharing_memory // _MEMORY_PER_BYTE
    largest_bytes = int(gather_numbers(world, [own_bytes]).min())
    if largest_bytes < sweep.min_bytes:
        if own_bytes > largest_bytes:
            threading.Event().wait()  # the rank that is short of memory reports it
        raise MemoryError(f"-b is above {largest_bytes} bytes, the most that free memory allows")
    if largest_bytes < sweep.sizes_bytes()[-1]:
        sweep = msgspec.structs.replace(sweep, max_bytes=largest_bytes)
        if comm.rank == 0:
            emit(messages.Capped(largest_bytes))

    benchmark = Benchmark(sweep, comm, world, lambda stage, s: emit(messages.Step(stage, s)))
    for row in benchmark.rows():
        if comm.rank == 0:
            emit(messages.Measured(row))


# CuPy destroys a communicator when it is collected, which can block.
_kept_open: list[object] = []

if __name__ == "__main__":
    main()
