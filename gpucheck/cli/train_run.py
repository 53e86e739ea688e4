"""From train's flags to its exit code."""

import sys
from pathlib import Path
from typing import Any

from gpucheck.cli.running import run
from gpucheck.inputs.options import make_options
from gpucheck.model.report import Report
from gpucheck.render.training import TrainingTerminal
from gpucheck.train.config.settings import Settings
from gpucheck.train.launcher.job import read_job, require_train_extra


def run_train(flags: dict[str, Any]) -> int:
    config, overrides = flags.pop("config"), flags.pop("overrides")
    choices = {name: flags.pop(name) for name in ("resume", "max_restarts")}
    choices["has_python_flag"] = flags["python"] is not None
    require_train_extra(sys.executable)

    def command(terminal: TrainingTerminal) -> Report:
        job = read_job(config, overrides, make_options(**flags), **choices)
        if isinstance(settings := job.settings, Settings):
            what = settings.task or f"{settings.model} on {settings.data_set}"
            terminal.note(f"{what}; dialect: {settings.dialect}")

        from gpucheck.commands.train import train

        report = train(job, terminal)
        if (training := report.training) and training.output_dir and training.history:
            from gpucheck.train.launcher.accuracy_plot import plot_accuracy

            plot_accuracy(training, Path(training.output_dir, "accuracy.png"))
        return report

    return run(command, flags, TrainingTerminal)
