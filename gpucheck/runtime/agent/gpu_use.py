"""The worker that reads how busy the GPUs are. Reading forks, as in counters.py."""

from gpucheck.probes.nvml import read_use
from gpucheck.runtime.agent.worker import Progress, serve
from gpucheck.runtime.protocol.messages import ReadAgain


def _read(order: ReadAgain, progress: Progress) -> None:
    for gpu in read_use(order.gpu_indices, order.call_timeout_s):
        progress.publish(gpu)


if __name__ == "__main__":
    serve(ReadAgain, _read)
