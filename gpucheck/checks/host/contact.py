"""Hosts whose agent did not start or did not last, and hosts listed twice."""

import re
import shlex
from pathlib import PurePosixPath

from gpucheck.checks.fixes import cuda_extra, install_gpucheck, login, on_host, ssh_command
from gpucheck.model.causes import Cause
from gpucheck.model.facts import SETUP_FAILED_STATUS, ContactFailure, Host
from gpucheck.model.findings import Finding
from gpucheck.model.install import Install

_SSH_ERROR_STATUS = 255
_NOT_EXECUTABLE_STATUSES = (126, 127)
_SYSTEM_PREFIXES = (".", "/", "/usr", "/usr/local")  # no place to make a venv
_NO_CONNECTION = re.compile(
    "timed out|No route to host|Network is unreachable|Could not resolve|Connection refused"
)
_NOT_INSTALLED = re.compile("No module named|Unknown option: -P")


def check_contact(hosts: list[Host], python: str, install: Install) -> list[Finding]:
    extras = {cuda_extra(host.facts) for host in hosts if host.facts}
    # A host without gpucheck cannot say what it has; CUDA 12 runs on the most cards.
    extra = min(filter(None, extras), default=None)
    findings = []
    for host in hosts:
        if host.failure:
            cause, summary, fix = _diagnose(host, host.failure, python, install, extra)
            findings.append(
                Finding(
                    cause, "fail", [host.name], summary, host.failure.stderr, fix, None, [host.name]
                )
            )
        if host.slots == 0:
            summary = f"it is also known as {', '.join(host.aliases)}, which the list leaves out"
            fix, names = "List each host under one name", [host.name]
            findings.append(
                Finding(Cause.DUPLICATE_HOST, "warn", names, summary, [], fix, None, names)
            )
        elif host.aliases:
            summary = f"{', '.join([host.host, *host.aliases])} are one host, which is used once"
            findings.append(Finding(Cause.DUPLICATE_HOST, "skip", [host.name], summary))
    return findings


def _diagnose(
    host: Host, failure: ContactFailure, python: str, install: Install, extra: str | None
) -> tuple[Cause, str, str]:
    said = "\n".join(failure.stderr)
    try_login = shlex.join([*ssh_command(host), "true"])
    if failure.greeted_as == install.build:
        if failure.silent_s is None and failure.exit_status != _SSH_ERROR_STATUS:
            return (
                Cause.AGENT_FAILURE,
                f"gpucheck's agent ended during: {failure.stage}",
                f"Look for what ended it: {on_host(host, 'sudo dmesg | tail')}",
            )
        if failure.owed_facts_as:
            ping = shlex.join(["ping", "-c", "1", "-M", "do", "-s", "8972", host.host])
            return (
                Cause.MTU_MISMATCH,
                "over ssh, its small messages arrive but its first large one did not",
                f"Use one MTU on NICs and switch ports; for 9000, this must work: {ping}",
            )
        how = f"was silent for {failure.silent_s:g} s" if failure.silent_s else "was disconnected"
        return (
            Cause.HOST_LOST,
            f"the host {how} during: {failure.stage}",
            f"Check its power, load and network: {on_host(host, 'uptime')}",
        )
    if failure.exit_status == SETUP_FAILED_STATUS:
        fix = "Make it work in a non-interactive bash there, or take it out of the config"
        return Cause.SETUP_FAILED, "one of setup_commands failed", fix
    if failure.greeted_as:
        return (
            Cause.GPUCHECK_VERSION_MISMATCH,
            f"it has gpucheck {failure.greeted_as}; this host has {install.build}",
            install_gpucheck(host, python, install, extra),
        )
    no_python = failure.exit_status in _NOT_EXECUTABLE_STATUSES or "execve(): " in said
    if no_python and str(PurePosixPath(python).parent.parent) in _SYSTEM_PREFIXES:
        fix = "Install gpucheck in a venv at one path on every host, and run it from there"
        return Cause.GPUCHECK_MISSING, f"{python} is not there", fix
    if no_python or _NOT_INSTALLED.search(said):
        return (
            Cause.GPUCHECK_MISSING,
            f"{python} is not there" if no_python else f"gpucheck is not installed for {python}",
            install_gpucheck(host, python, install, extra, make_venv=no_python),
        )
    if "srun: error" in said:
        fix = shlex.join(["scontrol", "show", "node", host.host])
        return Cause.HOST_UNREACHABLE, "Slurm could not start a step there", fix
    if failure.exit_status == _SSH_ERROR_STATUS and _NO_CONNECTION.search(said):
        return (
            Cause.HOST_UNREACHABLE,
            "ssh could not connect",
            f"Check the name, the host's power and its sshd until this works: {try_login}",
        )
    if failure.exit_status == _SSH_ERROR_STATUS:
        port = ["-p", str(host.port)] if host.port else []
        fix = (
            f"Log in once, to check and accept its host key: {try_login}"
            if "ost key" in said
            else shlex.join(["ssh-copy-id", *port, login(host)])
        )
        return Cause.SSH_FAILURE, "ssh could not log in without a prompt", fix
    return (
        Cause.AGENT_FAILURE,
        f"no agent answered within {failure.silent_s:g} s of starting it"
        if failure.silent_s
        else f"the agent did not start (exit status {failure.exit_status})",
        f"Make this work: {on_host(host, shlex.join([python, '-m', 'gpucheck', '--version']))}",
    )
