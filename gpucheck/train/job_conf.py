"""From the keys of job_conf to Settings, collecting every mistake on the way."""

import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from gpucheck.model.settings import PATH_KEYS, Settings
from gpucheck.model.spelling import nearest
from gpucheck.train import keys

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_TEXT_KEYS = ("job_name", "log_path", "model", "task", *PATH_KEYS)
_OORT_KEYS = ("round_", "pacer_", "exploration_", "blacklist_", "clip_", "cut_", "sample_window")
_TASK = re.compile(r"[\w.]+:\w+")
_REGISTERED_MODEL = re.compile(r"^@register_model\(\)$.*?^def (\w+)", re.MULTILINE | re.DOTALL)

Pairs = list[tuple[str, Any]]


class JobConf:
    def __init__(self, written: Pairs, overrides: Pairs, defaults: dict[str, Any]) -> None:
        """Under any of its names, a key's last value wins."""
        self.mistakes: list[str] = []
        self.notices: list[str] = []
        self._names: dict[str, str] = {}  # what the user called each key
        given = self._given(written + overrides)
        dialect = given.get("dialect") or _infer_dialect({key for key, _ in written})
        values = _defaults(dialect) | defaults | given
        self.settings = Settings(**_completed(values | {"dialect": dialect}))
        self.mistakes += self._conflicts()
        if "data_dir" in given and not ("data_set" in self._names or self.settings.task):
            self.mistakes.append("data_set: it is needed beside data_dir, as the default is digits")
        self.notices += self._unused(given)

    def missing_paths(self) -> Iterator[str]:
        for key in PATH_KEYS:
            path = getattr(self.settings, key)
            is_unused = key == "data_dir" and self.settings.data_set == "digits"
            # A variable that is left may be one that setup_commands define.
            if path and "$" not in path and not is_unused and not os.access(path, os.R_OK):
                yield f"{self._names.get(key, key)}: {path} is not there, or cannot be read"

    def _given(self, written: Pairs) -> dict[str, Any]:
        latest = {}
        for name, value in written:
            if (key := keys.OTHER_NAMES.get(name, name)) in _TYPES:
                latest[key], self._names[key] = value, name
            elif name in keys.NO_EFFECT:
                self.notices.append(f"{name} has no effect here")
            else:
                hint = nearest(name, [*_TYPES, *keys.OTHER_NAMES])
                self.mistakes.append(f"{name[:80]}: not a job key{hint}")
        given = {}
        for key, value in latest.items():
            try:
                if value not in (None, ""):
                    given[key] = _converted(key, value)
            except (ValueError, msgspec.ValidationError) as error:
                self.mistakes.append(f"{self._names[key]}: {error}")
        return given

    def _conflicts(self) -> Iterator[str]:
        own = self.settings
        if own.task and not _TASK.fullmatch(own.task):
            yield f"task: {own.task[:80]} is not package.module:function, or cv"
        if not own.task and own.model not in ("mlp", "cnn"):
            models = _torchvision_models()
            if models and own.model not in models:
                hint = nearest(own.model, [*models, "mlp", "cnn"])
                yield f"model: {own.model[:80]} is not mlp, cnn or one of torchvision's{hint}"
        if not own.task and own.data_set != "digits" and not own.data_dir:
            yield f"data_dir: it is needed for {own.data_set}"
        for low, high in (("filter_less", "filter_more"), ("dropout_low", "dropout_high")):
            if getattr(own, low) > getattr(own, high):
                yield f"{low}: it is above {high}"
        may_be_off = () if own.dialect == "fedscale" else ("yogi_beta2",)
        for key in ("yogi_beta", "yogi_beta2"):
            if (beta := getattr(own, key)) < 0 and (beta != -1 or key not in may_be_off):
                yield f"{key}: in the {own.dialect} dialect it must be from 0 to 1"

    def _unused(self, given: dict[str, Any]) -> Iterator[str]:
        own = self.settings
        reasons: dict[str, str] = {}
        if own.data_map_file and not own.enforce_random:
            reasons |= dict.fromkeys(("num_clients", "dirichlet_alpha"), "beside a client map")
        if own.dialect == "fedscale":
            reasons |= dict.fromkeys(("model_size", "clock_factor"), "in the fedscale dialect")
        if own.gradient_policy != "yogi":
            reasons |= {key: "without yogi" for key in given if key.startswith("yogi_")}
        if own.sample_mode != "oort":
            reasons |= {key: "without oort" for key in given if key.startswith(_OORT_KEYS)}
        if own.data_set == "digits" and not own.task:
            reasons["data_dir"] = "with digits"
        # A resolved config spells out every default, and those deserve no notice.
        usual = Settings(
            **_completed({"dialect": own.dialect, "model": own.model} | _defaults(own.dialect))
        )
        for key, reason in reasons.items():
            if key in given and given[key] != getattr(usual, key):
                yield f"{key} has no effect {reason}"


def _converted(key: str, value: Any) -> Any:
    kind = _TYPES[key]
    if isinstance(value, dict | list) and key != "task_args":
        raise ValueError("it takes one value, not a list or a map")
    if get_origin(kind) is Literal:
        choices = {_letters(choice): choice for choice in get_args(kind)}
        if choice := (choices | keys.SPELLINGS.get(key, {})).get(_letters(str(value))):
            return choice
        hint = nearest(str(value), get_args(kind))
        raise ValueError(f"{str(value)[:80]} is not one of {', '.join(get_args(kind))}{hint}")
    if key in _TEXT_KEYS:
        value = str(value)
    # Not strict, since YAML reads 1e-4 as text.
    return msgspec.convert(value, kind, strict=False)


def _defaults(dialect: str) -> dict[str, Any]:
    return keys.FEDSCALE_DEFAULTS if dialect == "fedscale" else {}


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())


def _infer_dialect(names: set[str]) -> str:
    is_fedscale = len(names & keys.ONLY_IN_FEDSCALE) > len(names & keys.ONLY_IN_PYRAMIDFL)
    return "fedscale" if is_fedscale else "pyramidfl"


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """Defaults that depend on other keys."""
    data_set = values.get("data_set", "digits")
    if values.get("task") == "cv":
        del values["task"]
    model = values.setdefault("model", keys.DEFAULT_MODELS.get(data_set, "shufflenet_v2_x2_0"))
    values.setdefault("data_dir", keys.DEFAULT_FOLDERS.get(data_set))
    if values["dialect"] != "fedscale":
        cost = next((cost for family, cost in keys.RELATIVE_COST.items() if family in model), 1)
        values.setdefault("clock_factor", Settings().clock_factor * cost)
    values.setdefault("log_path", ".")
    for key in ("log_path", *PATH_KEYS):
        if values.get(key):
            values[key] = expanded(values[key])
    return values


def expanded(path: str) -> str:
    """Absolute, since ranks on other hosts start in their home folder."""
    path = os.path.expanduser(os.path.expandvars(path))  # noqa: PTH111 (Path's can raise)
    return path if path.startswith("$") else str(Path(path).absolute())


def _torchvision_models() -> set[str]:
    """Read from its source, since importing it takes seconds. Empty if only the hosts have it."""
    package = importlib.util.find_spec("torchvision")
    files = Path(package.origin).parent.glob("models/*.py") if package and package.origin else []
    return {name for file in files for name in _REGISTERED_MODEL.findall(file.read_text("utf-8"))}
