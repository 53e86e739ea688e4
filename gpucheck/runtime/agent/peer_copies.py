"""The worker that checks copies between every two GPUs of this host that have a direct path."""

from itertools import permutations

from gpucheck.model.trial import PeerCopy
from gpucheck.runtime.agent.worker import Progress, serve

_WORDS = 1 << 19


def _copy_between(uuids: list[str], progress: Progress) -> None:
    progress.begin("CUDA start-up")
    from gpucheck.device.cuda import CudaDevice
    from gpucheck.device.workloads import random_tile

    devices, buffers = {}, {}
    for uuid in uuids:
        devices[uuid] = CudaDevice(uuid)
        buffers[uuid] = devices[uuid].allocate(8 * _WORDS)
        progress.begin("CUDA start-up")

    for seed, (source, target) in enumerate(permutations(uuids, 2)):
        sender, receiver, tile = devices[source], devices[target], random_tile(seed)
        if not sender.can_reach(receiver):
            continue
        progress.publish(PeerCopy(source, target))
        wrong = 0
        # The copy engine, and then a kernel's own stores, which are how NCCL sends.
        for by_kernel in (False, True):
            receiver.use()
            receiver.fill(buffers[target], _WORDS, ~tile)
            with sender.reaching(receiver):
                sender.fill(buffers[target if by_kernel else source], _WORDS, tile)
                if not by_kernel:
                    sender.copy(buffers[target], buffers[source], 8 * _WORDS)
            receiver.use()
            wrong += receiver.count_wrong(buffers[target], _WORDS, tile)
        progress.publish(PeerCopy(source, target, wrong))


if __name__ == "__main__":
    serve(list[str], _copy_between)
