"""The worker that reads the counters. Reading forks, which an agent with threads must not do."""

from gpucheck.probes.host import read_counters
from gpucheck.runtime.agent.worker import Progress, serve
from gpucheck.runtime.protocol.messages import ReadAgain


def _read(order: ReadAgain, progress: Progress) -> None:
    progress.publish(read_counters(order.gpu_indices, order.call_timeout_s))


if __name__ == "__main__":
    serve(ReadAgain, _read)
