"""Accuracy against simulated time and real time."""

from pathlib import Path

from matplotlib.figure import Figure

from gpucheck.model.training import Round

_HOUR_S = 3600


def plot_accuracy(history: list[Round], path: Path) -> None:
    """A task with no accuracy has its test loss plotted."""
    metric = (
        "test_accuracy" if any("test_accuracy" in one.metrics for one in history) else "test_loss"
    )
    if not (tested := [one for one in history if metric in one.metrics]):
        return
    figure = Figure(figsize=(10, 4), layout="constrained")
    simulated, real = figure.subplots(1, 2, sharey=True)
    values = [one.metrics[metric] for one in tested]
    for axes, label, times in (
        (simulated, "simulated hours", [one.clock_s / _HOUR_S for one in tested]),
        (real, "seconds of training", [one.wall_s for one in tested]),
    ):
        axes.plot(times, values, marker="o", markersize=3)
        axes.set_xlabel(label)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    simulated.set_ylabel(metric.replace("_", " "))
    figure.savefig(path, dpi=110)
