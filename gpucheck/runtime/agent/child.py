"""What a child that works on GPUs tells its agent. Each step is announced, to place a hang."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

import msgspec

from gpucheck.runtime.protocol.errors import describe

T = TypeVar("T")
STAGE, RESULT, ERROR, DONE = (f"gpucheck-{word} " for word in ("stage", "result", "error", "done"))


def serve(order_type: type[T], work: Callable[[T], None]) -> NoReturn:
    try:
        work(msgspec.json.decode(sys.argv[1], type=order_type))
        _say(DONE)
    except Exception as error:
        _say(ERROR + describe(error))
    os._exit(0)  # destructors can block after a fault


def begin(stage: str) -> None:
    _say(STAGE + stage)


def publish(result: object) -> None:
    _say(RESULT + msgspec.json.encode(result).decode())


def _say(line: str) -> None:
    sys.stdout.write(f"\n{line}\n")
    sys.stdout.flush()
