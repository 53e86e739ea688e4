"""Plots a run's accuracy against its rounds or simulated time, and against real time."""

from pathlib import Path

from matplotlib.figure import Figure

from gpucheck.model.training import Training, chief_metric

_HOUR_S = 3600


def plot_accuracy(training: Training, path: Path) -> None:
    """Plot the accuracy or, if the run has none, its chief metric."""
    names = (name for result in reversed(training.history) for name in result.metrics)
    if (metric := chief_metric(names)) is None:
        return
    tested = [result for result in training.history if metric in result.metrics]
    steps: tuple[str, list[float]] = f"{training.unit}s", [result.round for result in tested]
    if training.mode == "clients":
        steps = "simulated hours", [result.clock_s / _HOUR_S for result in tested]
    figure = Figure(figsize=(10, 4), layout="constrained")
    both = figure.subplots(1, 2, sharey=True)
    real = "seconds of training", [result.wall_s for result in tested]
    for axes, (label, times) in zip(both, (steps, real), strict=True):
        axes.plot(times, [result.metrics[metric] for result in tested], marker="o", markersize=3)
        axes.set_xlabel(label)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    both[0].set_ylabel(metric.replace("_", " "))
    figure.savefig(path, dpi=110)
