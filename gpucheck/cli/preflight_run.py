"""From preflight's flags to its files and its exit code."""

from typing import Any

from gpucheck.cli.outputs import Outputs
from gpucheck.cli.running import bad_input_report, run
from gpucheck.commands import public
from gpucheck.model.report import EXIT_BAD_INPUT, Report
from gpucheck.render.terminal import Terminal


def run_preflight(flags: dict[str, Any]) -> int:
    outputs = Outputs(flags, inputs=[flags["hostfile"], flags["policy"]])
    outputs.refuse_mistakes()

    def command(terminal: Terminal) -> Report:
        report = public.preflight(_progress=terminal, **flags)
        terminal.close()
        if failures := outputs.write(report):
            report.findings += failures
            report.conclude(report.exit_code or EXIT_BAD_INPUT)
        return report

    return run(command, flags, Terminal)


def write_refusal(flags: dict[str, Any], message: str) -> None:
    """Or the files of an earlier pass would stand for this run."""
    outputs = Outputs(flags, inputs=[flags["hostfile"], flags["policy"]])
    outputs.write(bad_input_report("preflight", message))
