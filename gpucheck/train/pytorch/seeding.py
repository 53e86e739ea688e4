"""Seeds every generator that a user's model or data may draw on."""

import random

import numpy as np
import torch


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a millisecond
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
