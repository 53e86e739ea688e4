"""From preflight's flags to its files and its exit code."""

from typing import Any

from msgspec.structs import replace

from gpucheck.api.policy_file import read_policy
from gpucheck.api.preflight import preflight
from gpucheck.cli.outputs import Outputs
from gpucheck.cli.running import bad_input_report, run
from gpucheck.model.levels import choose_level
from gpucheck.model.options import Options
from gpucheck.model.report import EXIT_BAD_INPUT, Report
from gpucheck.render.terminal import Terminal


def run_preflight(flags: dict[str, Any]) -> int:
    policy, allow_cpu = flags.pop("policy"), flags.pop("allow_cpu")
    level_name, duration_s = flags.pop("level"), flags.pop("duration_s")
    outputs = Outputs(flags, inputs=[flags["hostfile"], policy])
    outputs.refuse_mistakes()

    def command(options: Options, terminal: Terminal) -> Report:
        level = choose_level(level_name, duration_s)
        if policy is not None:
            options = replace(options, policy=read_policy(policy))
        report = preflight(level, options, terminal, allow_cpu=allow_cpu)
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
