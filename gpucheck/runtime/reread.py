"""Reads this host's counters again. Reading forks, which an agent with threads must not."""

from gpucheck.probes.host import reread_host
from gpucheck.runtime import child
from gpucheck.runtime.messages import ReadAgain

if __name__ == "__main__":
    child.serve(
        ReadAgain, lambda order: child.publish(reread_host(order.gpu_indices, order.call_timeout_s))
    )
