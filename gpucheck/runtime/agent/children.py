"""An agent's part in work that may hang: start a child for it, and read how far it got."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import IO, NamedTuple

import msgspec

from gpucheck.model.facts import Counters
from gpucheck.model.trial import Figures, PeerCopies, PeerCopy, Trial
from gpucheck.runtime.agent import child
from gpucheck.runtime.protocol import messages
from gpucheck.runtime.protocol.processes import last_lines, spawn

_OUTPUT_LINES = 3
_POLL_S = 0.5
_START_S = 20.0


class _Account(NamedTuple):
    is_done: bool
    stage: str
    results: list[str]
    error: str | None  # None for unfinished work means that it timed out
    output: list[str]


def run_trial(order: messages.TrialOrder, env: dict[str, str], timeout_s: float) -> Trial:
    ran = _run("trial", order, env, timeout_s)
    return Trial(
        uuid=order.uuid,
        passed=ran.is_done,
        stage=ran.stage,
        error=ran.error,
        output=ran.output,
        figures=msgspec.json.decode(ran.results[0], type=Figures) if ran.results else None,
    )


def run_peer_copies(request: messages.CopyBetweenGpus) -> PeerCopies:
    ran = _run("peer_copies", request.uuids, request.env, request.timeout_s)
    copies = (msgspec.json.decode(result, type=PeerCopy) for result in ran.results)
    latest = {(copy.source, copy.target): copy for copy in copies}
    return PeerCopies(copies=list(latest.values()), finished=ran.is_done, error=ran.error)


def read_counters_in_child(request: messages.ReadAgain) -> messages.ReadAgainReply:
    ran = _run("counters", request, {}, _START_S + 2 * request.call_timeout_s)
    if not ran.is_done:
        return messages.ReadAgainReply(None, ran.error or "it timed out")
    return messages.ReadAgainReply(msgspec.json.decode(ran.results[0], type=Counters))


def _run(module: str, order: object, env: dict[str, str], timeout_s: float) -> _Account:
    full_env = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **env, "NCCL_COMM_BLOCKING": "1"}
    full_env.pop("NCCL_COMM_ID", None)
    argument = msgspec.json.encode(order).decode()
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, "-P", "-m", f"gpucheck.runtime.agent.{module}", argument]
        ending = _wait(spawn(command, full_env, log), log, timeout_s)
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
        output = [x for x in last_lines(log, _OUTPUT_LINES) if not x.startswith("gpucheck-")]
    stage = ["start-up", *_said(child.STAGE, lines)][-1]
    if child.DONE in lines:
        return _Account(True, stage, _said(child.RESULT, lines), None, [])
    error = [ending, *_said(child.ERROR, lines)][-1]
    return _Account(False, stage, _said(child.RESULT, lines), error, output)


def _wait(process: subprocess.Popen[bytes], log: IO[bytes], timeout_s: float) -> str | None:
    """How it ended; None if it went `timeout_s` without announcing a step."""
    read_bytes, deadline = 0, time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            return f"its process ended with status {process.wait(_POLL_S)}"
        except subprocess.TimeoutExpired:
            size_bytes = os.fstat(log.fileno()).st_size
            news = os.pread(log.fileno(), size_bytes - read_bytes, read_bytes)
            read_bytes = size_bytes
            if b"\ngpucheck-" in news:  # a library that logs as it hangs is no progress
                deadline = time.monotonic() + timeout_s
    process.kill()
    return None


def _said(prefix: str, lines: Iterable[str]) -> list[str]:
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
