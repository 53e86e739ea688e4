"""The names of the built-in models and data sets, and a check of `model` and `task`."""

import re
from collections.abc import Iterator

from gpucheck.model.spelling import nearest

DEFAULT_MODELS = {"digits": "mlp", "mnist": "cnn", "fashion_mnist": "cnn"}
DEFAULT_FOLDERS = {"cifar10": "~/cifar10", "fashion_mnist": "/usr/share/datasets/fashion-mnist"}
_BUILT_IN = ("linear", "mlp", "cnn")


def check_model(task: str | None, model: str) -> Iterator[str]:
    if task and not re.fullmatch(r"[\w.]+:\w+", task):
        yield f"task: {task[:80]} is not package.module:function, or cv"
    if task or model in _BUILT_IN:
        return
    try:
        from torchvision import models  # takes seconds, so only a job that needs it waits
    except Exception:  # only the hosts need a working one, and each rank checks the name again
        return
    if model not in (known := models.list_models(models)):
        hint = nearest(model, [*known, *_BUILT_IN])
        yield f"model: {model[:80]} is not linear, mlp, cnn or one of torchvision's{hint}"
