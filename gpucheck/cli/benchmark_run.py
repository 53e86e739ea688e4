"""From a benchmark's flags to its exit code."""

import sys
from datetime import datetime
from typing import Any

from gpucheck.cli.running import run
from gpucheck.commands.benchmark import benchmark
from gpucheck.inputs import benchmark as benchmark_inputs
from gpucheck.inputs.options import make_options
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.report import EXIT_BAD_INPUT, Report
from gpucheck.model.split import parse_split
from gpucheck.model.sweep import Blocking, Loop, Sweep, make_sweep
from gpucheck.render.nccl_tests_json import to_nccl_tests_json
from gpucheck.render.terminal import NcclTestsTerminal, Terminal


def run_benchmark(collective: str, flags: dict[str, Any]) -> int:
    flags["blocking"] = Blocking(flags["blocking"])
    flags["step_timeout_s"] = flags["step_timeout_s"] or None  # nccl-tests' "off"
    loop = Loop(**{name: flags.pop(name) for name in Loop.__struct_fields__})
    settings = {name: flags.pop(name) for name in Sweep.__struct_fields__ if name in flags}
    min_busbw_gb_s, baseline = flags.pop("min_busbw_gb_s"), flags.pop("baseline")
    json_path, as_nccl_tests = flags.pop("output_file"), flags.pop("text_format") == "nccl-tests"
    if as_nccl_tests and flags["as_json"]:
        raise InputError("--json and --format nccl-tests both need stdout; -J writes a file")

    def command(terminal: Terminal) -> Report:
        options = make_options(**flags)
        benchmark_inputs.refuse_lacking_variables(options.env)
        sweep = make_sweep(
            collective=collective, loop=loop, split=parse_split(options.env), **settings
        )
        gates = benchmark_inputs.read_gates(min_busbw_gb_s, baseline, options.env)
        if json_path is not None:
            benchmark_inputs.require_writable(json_path)
        start = datetime.now()
        report = benchmark(sweep, gates, options, terminal)
        if json_path is not None and not options.dry_run:
            text = to_nccl_tests_json(report, ["gpucheck", *sys.argv[1:]], start, datetime.now())
            try:
                terminal.note(f"wrote {benchmark_inputs.write_new_file(json_path, text)}")
            except OSError as error:  # the results are still shown
                summary = f"-J {json_path}: {error.strerror}"
                report.findings.append(Finding(Cause.BAD_INPUT, "fail", [], summary))
                report.conclude(report.exit_code or EXIT_BAD_INPUT)
        return report

    return run(command, flags, NcclTestsTerminal if as_nccl_tests else Terminal)
