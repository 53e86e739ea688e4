"""From the keys of job_conf to typed values, in any mode, collecting every mistake on the way."""

import importlib.util
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from gpucheck.model.spelling import nearest
from gpucheck.train.clients import keys
from gpucheck.train.config.settings import PATH_KEYS, CommonSettings
from gpucheck.train.sites.settings import MODES

ALL_KEYS = {"mode", *(key for kind in MODES.values() for key in kind.__struct_fields__)}
_OWN_MODELS = ("linear", "mlp", "cnn")
_TEXT_KEYS = ("job_name", "log_path", "model", "task", *PATH_KEYS)
_MAP_KEYS = ("task_args", "params", "sites")
_TASK = re.compile(r"[\w.]+:\w+")
_REGISTERED_MODEL = re.compile(r"^@register_model\(\)$.*?^def (\w+)", re.MULTILINE | re.DOTALL)

Pairs = list[tuple[str, Any]]


class JobKeys:
    def __init__(
        self, kind: type[CommonSettings], other_names: Mapping[str, str], no_effect: Collection[str]
    ) -> None:
        self.mistakes: list[str] = []
        self.notices: list[str] = []
        self.names: dict[str, str] = {}  # what the user called each key
        self._types = {field.name: field.type for field in msgspec.structs.fields(kind)}
        self._other_names, self._no_effect = other_names, no_effect

    def needed_paths(self) -> Iterator[tuple[str, str]]:
        """Each with its key."""
        yield from ()

    def missing_paths(self) -> Iterator[str]:
        for key, path in self.needed_paths():
            # A variable that is left may be one that setup_commands define.
            if "$" not in path and not os.access(path, os.R_OK):
                yield f"{self.names.get(key, key)}: {path} is not there, or cannot be read"

    def read(self, written: Pairs) -> dict[str, Any]:
        """Under any of its names, a key's last value wins."""
        latest: dict[str, Any] = {}
        for name, value in written:
            whole, dot, part = name.partition(".")
            if dot and whole in _MAP_KEYS and isinstance(earlier := latest.get(whole) or {}, dict):
                name, value = whole, earlier | {part: value}
            if (key := self._other_names.get(name, name)) in self._types:
                latest[key], self.names[key] = value, name
            elif name in self._no_effect:
                self.notices.append(f"{name} has no effect here")
            elif name != "mode":
                self.mistakes.append(f"{name[:80]}: not a job key{self._hint(name)}")
        given = {}
        for key, value in latest.items():
            try:
                if value not in (None, ""):
                    given[key] = _converted(key, value, self._types[key])
            except (ValueError, msgspec.ValidationError) as error:
                self.mistakes.append(f"{self.names[key]}: {error}")
        return given

    def _hint(self, name: str) -> str:
        if modes := [mode for mode, kind in MODES.items() if name in kind.__struct_fields__]:
            return f" of this mode, but of mode: {' or '.join(modes)}"
        return nearest(name, ["mode", *self._types, *self._other_names])


def check_model(task: str | None, model: str) -> Iterator[str]:
    if task and not _TASK.fullmatch(task):
        yield f"task: {task[:80]} is not package.module:function, or cv"
    if not task and model not in _OWN_MODELS:
        models = _torchvision_models()
        if models and model not in models:
            hint = nearest(model, [*models, *_OWN_MODELS])
            yield f"model: {model[:80]} is not linear, mlp, cnn or one of torchvision's{hint}"


def with_full_paths(values: dict[str, Any]) -> dict[str, Any]:
    values = {"log_path": "."} | values
    return values | {k: expanded(values[k]) for k in ("log_path", *PATH_KEYS) if values.get(k)}


def expanded(path: str) -> str:
    """Absolute, since ranks on other hosts start in their home folder."""
    path = os.path.expanduser(os.path.expandvars(path))  # noqa: PTH111 (Path's can raise)
    return path if path.startswith("$") else str(Path(path).absolute())


def _converted(key: str, value: Any, kind: Any) -> Any:
    if isinstance(value, dict | list) and key not in _MAP_KEYS:
        raise ValueError("it takes one value, not a list or a map")
    if literal := next(
        (one for one in (kind, *get_args(kind)) if get_origin(one) is Literal), None
    ):
        choices = {_letters(choice): choice for choice in get_args(literal)}
        spelt = (keys.SPELLINGS.get(key, {}) | choices).get(_letters(str(value)))
        if spelt in choices.values():
            return spelt
        hint = nearest(str(value), choices.values())
        raise ValueError(f"{str(value)[:80]} is not one of {', '.join(choices.values())}{hint}")
    if key in _TEXT_KEYS:
        value = str(value)
    if key == "sites" and isinstance(value, dict):  # YAML reads a name such as 1 as a number
        value = {str(name): host for name, host in value.items()}
    # Not strict, since YAML reads 1e-4 as text.
    return msgspec.convert(value, kind, strict=False)


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())


def _torchvision_models() -> set[str]:
    """Read from its source, since importing it takes seconds. Empty if only the hosts have it."""
    package = importlib.util.find_spec("torchvision")
    files = Path(package.origin).parent.glob("models/*.py") if package and package.origin else []
    return {name for file in files for name in _REGISTERED_MODEL.findall(file.read_text("utf-8"))}
