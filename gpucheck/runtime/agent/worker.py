"""A worker is a program that an agent starts for work that may hang. Here are both sides.

A worker sends the same events as a rank. It announces each step, so that a hang can be placed.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NoReturn, TypeVar

import msgspec

from gpucheck.probes.isolation.channel import Channel
from gpucheck.probes.isolation.processes import last_lines, spawn
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.protocol.errors import describe

T = TypeVar("T")
_Event = messages.Step | messages.Reported | messages.Failed | messages.Finished

_OUTPUT_LINES = 3


class Progress:
    """What a worker uses to tell its agent how far it has got."""

    def __init__(self, send: Callable[[_Event], None]) -> None:
        self._send, self._steps = send, 0

    def begin(self, stage: str) -> None:
        self._steps += 1
        self._send(messages.Step(self._steps, stage))

    def publish(self, result: object) -> None:
        self._send(messages.Reported(msgspec.Raw(msgspec.json.encode(result))))


def serve(order_type: type[T], work: Callable[[T, Progress], None]) -> NoReturn:
    """Be a worker: take the order from the agent, do the work, and exit."""
    agent: Channel[T] = Channel(socket.socket(fileno=int(sys.argv[1])), order_type)
    try:
        work(next(agent.messages()), Progress(agent.send))
        agent.send(messages.Finished())
    except Exception as error:
        agent.send(messages.Failed(describe(error)))
    os._exit(0)  # destructors can block after a fault


@dataclass
class Outcome(Generic[T]):
    is_done: bool = False
    stage: str = "start-up"
    results: list[T] = field(default_factory=list)
    error: str | None = None  # None for unfinished work means that it timed out
    output: list[str] = field(default_factory=list)  # the last lines, if it is unfinished


def run_worker(
    module: str, order: object, result_type: type[T], env: dict[str, str], timeout_s: float
) -> Outcome[T]:
    """Run `module` until it ends, or sends nothing for `timeout_s`. Its output is no progress."""
    outcome: Outcome[T] = Outcome()
    ours, theirs = socket.socketpair()
    worker: Channel[_Event] = Channel(ours, _Event)
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            worker.send(order)
            command = [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())]
            process = spawn(command, env, log, [theirs.fileno()])
        for event in worker.messages(timeout_s):
            match event:
                case messages.Step():
                    outcome.stage = event.stage
                case messages.Reported(payload):
                    outcome.results.append(msgspec.json.decode(payload, type=result_type))
                case messages.Failed() | messages.Finished():
                    outcome.is_done = isinstance(event, messages.Finished)
                    outcome.error = event.error if isinstance(event, messages.Failed) else None
                    break
        has_ended = outcome.is_done or outcome.error or not worker.is_open
        try:
            # Its GPU is not free for the next user until it has exited.
            status = process.wait(timeout_s if has_ended else 0)
        except subprocess.TimeoutExpired:
            process.kill()
        else:
            if not outcome.is_done:
                outcome.error = outcome.error or f"its process ended with status {status}"
        outcome.output = [] if outcome.is_done else last_lines(log, _OUTPUT_LINES)
    return outcome
