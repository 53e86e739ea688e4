"""Lists what programs may rely on, a line each: commands, flags, API names and JSON keys.

At a release, `python -m tests.surface > tests/fixtures/released-surface.txt` records it.
"""

import inspect

import click
import msgspec.inspect

import gpucheck
from gpucheck import cli
from gpucheck.checks.registry import CAUSES


def command_line():
    for name, command in cli.gpucheck.commands.items():
        yield f"command {name}"
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                yield f"argument {name} {parameter.name} nargs={parameter.nargs}"
                continue
            kind = "switch" if parameter.is_flag else "repeated" if parameter.multiple else "value"
            for flag in parameter.opts + parameter.secondary_opts:
                yield f"flag {name} {flag} {kind}"
            for choice in getattr(parameter.type, "choices", ()):
                yield f"choice {name} {parameter.opts[0]} {choice}"


def python_api():
    for name in gpucheck.__all__:
        value = getattr(gpucheck, name)
        yield f"api {name}"
        if inspect.isfunction(value):
            for parameter in inspect.signature(value).parameters.values():
                if not parameter.name.startswith("_") and parameter.kind != parameter.VAR_KEYWORD:
                    yield f"keyword {name} {parameter.name}={parameter.default!r}"
        elif issubclass(value, Exception):
            yield from (f"api {name} is a {base.__name__}" for base in value.__mro__[1:])


def json_keys(shape, path="report"):
    """Give each key at any depth, with the name of its attribute in the API."""
    match shape:
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                yield f"key {path}.{field.encode_name} attribute={field.name}"
                yield from json_keys(field.type, f"{path}.{field.encode_name}")
        case msgspec.inspect.UnionType(types=types) | msgspec.inspect.TupleType(item_types=types):
            for member in types:
                yield from json_keys(member, path)
        case msgspec.inspect.CollectionType(item_type=item):
            yield from json_keys(item, f"{path}[]")
        case msgspec.inspect.DictType(value_type=item):
            yield from json_keys(item, f"{path}.*")


def surface():
    keys = json_keys(msgspec.inspect.type_info(gpucheck.Report))
    return {*command_line(), *python_api(), *keys, *(f"cause {cause}" for cause in CAUSES)}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
