"""Tensors through the Communicator that the benchmarks use."""

import torch
from torch import Tensor

from gpucheck.collectives.call import Call
from gpucheck.collectives.communicator import Communicator
from gpucheck.collectives.table import COLLECTIVES
from gpucheck.model.sweep import Case

_SUM = Case("double", "sum")


class Exchange:
    def __init__(self, comm: Communicator, *, through_host: bool) -> None:
        self.rank, self.size = comm.rank, comm.size
        self._comm, self._through_host = comm, through_host

    def sum(self, values: Tensor) -> None:
        """In place, and in doubles, so that the order of summing leaves no trace in a float."""
        if self.size == 1:
            return
        staged = values.cpu() if self._through_host else values
        if staged.is_cuda:
            torch.cuda.synchronize()  # NCCL has a stream of its own
        address = staged.data_ptr()
        self._comm.bind(COLLECTIVES["allreduce"], Call(_SUM, address, address, len(staged), True))()
        self._comm.wait()
        if staged is not values:
            values.copy_(staged)
