"""Reading --policy."""

import tomllib
from collections.abc import Iterator
from typing import Any

import msgspec

from gpucheck.checks.registry import CAUSES
from gpucheck.inputs.files import read_user_file
from gpucheck.model.errors import InputError
from gpucheck.model.policy import POLICY_SCHEMA, Expectations, Policy, Thresholds
from gpucheck.model.spelling import nearest
from gpucheck.model.units import MIB

_TABLES = {"thresholds": Thresholds.__struct_fields__, "expect": Expectations.__struct_fields__}
_KEYS = {
    *Policy.__struct_fields__,
    *(f"{table}.{key}" for table, keys in _TABLES.items() for key in keys),
}


def read_policy(path: str) -> Policy:
    try:
        document = tomllib.loads(read_user_file(path, MIB))
        if isinstance(schema := document.get("schema"), int) and schema > POLICY_SCHEMA:
            raise InputError(f"{path} is for a newer gpucheck (schema {schema})")
        if mistakes := list(_mistakes(document)):
            raise InputError(f"{path}: {'; '.join(mistakes)}")
        return msgspec.convert(document, Policy)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _mistakes(document: dict[str, Any]) -> Iterator[str]:
    keys = list(document)
    for table in _TABLES:
        if isinstance(document.get(table), dict):
            keys += [f"{table}.{key}" for key in document[table]]
    for key in [key for key in keys if key not in _KEYS][:10]:
        # In TOML, a key that follows a table's heading belongs to that table.
        is_misplaced = key.partition(".")[2] in Policy.__struct_fields__
        hint = " (put it above the first [table])" if is_misplaced else nearest(key, _KEYS)
        yield f"{key!a} is not a key{hint}"
    ignored = document.get("ignore")
    for name in map(str, ignored[:200] if isinstance(ignored, list) else []):
        if name not in CAUSES:
            yield f"{name!a} is not a finding's id{nearest(name, CAUSES)}"
        elif CAUSES[name].about.never_ignored:
            yield f"{name} cannot be ignored, or a pass would prove nothing"
