"""Reads this host's counters again. Reading forks, which an agent with threads must not."""

from gpucheck.probes.host import read_counters
from gpucheck.runtime.agent import child
from gpucheck.runtime.protocol.messages import ReadAgain

if __name__ == "__main__":
    child.serve(
        ReadAgain,
        lambda order: child.publish(read_counters(order.gpu_indices, order.call_timeout_s)),
    )
