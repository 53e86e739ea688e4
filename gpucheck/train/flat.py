"""A model whose weights are views of one vector, so that resetting or stepping is one operation."""

import torch
from torch import Tensor, nn

from gpucheck.model.errors import InputError


class FlatModel:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.float().to(device)
        trainable = [tensor for tensor in module.parameters() if tensor.requires_grad]
        if not trainable:
            raise InputError("the model has no parameter to train")
        saved = module.state_dict().keys()
        buffers = [tensor for name, tensor in module.named_buffers() if name in saved]
        # One that holds infinities is a constant, such as a mask, and has no finite difference.
        averaged = [b for b in buffers if b.is_floating_point() and bool(b.isfinite().all())]
        self._counters = [(b, b.clone()) for b in buffers if not b.is_floating_point()]

        tensors: list[Tensor] = [*trainable, *averaged]
        self.sizes = [tensor.numel() for tensor in trainable]
        self.weights = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        self.parameters = self.weights[: sum(self.sizes)]  # the buffers follow
        self.gradient = torch.zeros_like(self.parameters)
        for tensor, view in zip(
            tensors, self.weights.split([t.numel() for t in tensors]), strict=True
        ):
            tensor.data = view.view(tensor.shape)
        for tensor, view in zip(trainable, self.gradient.split(self.sizes), strict=True):
            tensor.grad = view.view(tensor.shape)

    def load(self, weights: Tensor) -> None:
        self.weights.copy_(weights)
        for counter, initial in self._counters:
            counter.copy_(initial)

    def named_tensors(self) -> dict[str, Tensor]:
        return {name: own.detach().cpu().clone() for name, own in self.module.state_dict().items()}
