"""From parsed flags to an exit code: options, signals, output."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gpucheck.api import inputs
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.hostfile import parse_host_list
from gpucheck.model.options import OpenMpi, Options
from gpucheck.model.report import EXIT_BAD_INPUT, Report
from gpucheck.render.document import to_json
from gpucheck.render.terminal import NcclTestsTerminal, Terminal

T = TypeVar("T", bound=Terminal)

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(command: Callable[[Options, T], Report], flags: dict[str, Any], kind: type[T]) -> int:
    as_json = flags.pop("as_json")
    _interrupt_once()
    terminal = kind(to_stderr=as_json or kind is NcclTestsTerminal, show_launch=flags["dry_run"])
    try:
        inputs.refuse_to_be_a_task(sys.argv[1:])
        report = command(_options(flags), terminal)
    finally:
        terminal.close()
    terminal.finish(report)
    if as_json:
        click.echo(to_json(report))
    return report.exit_code


def bad_input_report(command: str, message: str) -> Report:
    report = Report(command=command, findings=[Finding(Cause.BAD_INPUT, "fail", [], message)])
    return report.conclude(EXIT_BAD_INPUT)


def print_bad_input(command: str, message: str) -> None:
    click.echo(to_json(bad_input_report(command, message)))


def _options(flags: dict[str, Any]) -> Options:
    hostfile, host_list, mpirun = flags.pop("hostfile"), flags.pop("hosts"), flags.pop("mpirun")
    if hostfile is not None and host_list is not None:
        raise InputError("give --hostfile or --hosts, not both")
    hosts = None
    if hostfile is not None:
        hosts = inputs.read_hostfile(hostfile)
    elif host_list is not None:
        hosts = parse_host_list(host_list)
    python = flags.pop("python") or sys.executable
    env = inputs.forwarded_env(flags.pop("env"))
    return Options(
        hosts=hosts,
        # Not resolved: a venv's python is a link to one without gpucheck.
        python=str(Path(python).absolute()) if "/" in python else python,
        open_mpi=OpenMpi() if mpirun is None else inputs.site_open_mpi(mpirun),
        interface=inputs.interface_choice(flags.pop("interface"), env),
        env=env,
        **flags,
    )


def _interrupt_once() -> None:
    """A second Ctrl-C must not cut short the clean-up that the first began."""

    def interrupt(*_: object) -> None:
        for ending in _ENDING_SIGNALS:
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    for ending in _ENDING_SIGNALS:
        is_under_nohup = ending == signal.SIGHUP and signal.getsignal(ending) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(ending, interrupt)
