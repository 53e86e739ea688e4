"""Accuracy against simulated time and real time."""

from pathlib import Path

from matplotlib.figure import Figure

from gpucheck.model.training import Training, chief_metric

_HOUR_S = 3600


def plot_accuracy(training: Training, path: Path) -> None:
    """A run with no accuracy has its chief metric plotted."""
    names = (name for one in reversed(training.history) for name in one.metrics)
    if (metric := chief_metric(names)) is None:
        return
    tested = [one for one in training.history if metric in one.metrics]
    steps: tuple[str, list[float]] = f"{training.unit}s", [one.round for one in tested]
    if training.mode == "clients":
        steps = "simulated hours", [one.clock_s / _HOUR_S for one in tested]
    figure = Figure(figsize=(10, 4), layout="constrained")
    both = figure.subplots(1, 2, sharey=True)
    real = "seconds of training", [one.wall_s for one in tested]
    for axes, (label, times) in zip(both, (steps, real), strict=True):
        axes.plot(times, [one.metrics[metric] for one in tested], marker="o", markersize=3)
        axes.set_xlabel(label)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    both[0].set_ylabel(metric.replace("_", " "))
    figure.savefig(path, dpi=110)
