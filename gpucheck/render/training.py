"""Training in a terminal: a bar with the time left, and a line for each test."""

import time
from collections import deque
from datetime import timedelta

from gpucheck.model.training import Round, Training
from gpucheck.render.summary import line
from gpucheck.render.terminal import Terminal

_QUIET_S = 10.0  # the longest that a log goes without a line
_ROUNDS_IN_PACE = 50


class TrainingTerminal(Terminal):
    def __init__(self, *, as_json: bool, show_launch: bool, is_verbose: bool = False) -> None:
        super().__init__(as_json=as_json, show_launch=show_launch, is_verbose=is_verbose)
        self._recent: deque[Round] = deque(maxlen=_ROUNDS_IN_PACE)
        self._last_line = time.monotonic()
        self._accuracy = ""

    def trained(self, training: Training) -> None:
        latest = training.history[-1]
        if self._recent and self._recent[-1].round != latest.round - 1:
            self._recent.clear()
        self._recent.append(latest)
        first = self._recent[0]
        pace_s = (
            (latest.wall_s - first.wall_s) / (latest.round - first.round)
            if first is not latest
            else latest.wall_s / latest.round
        )
        left = f"{timedelta(seconds=round(pace_s * (training.rounds - latest.round)))} left"
        if "test_accuracy" in latest.metrics:
            self._accuracy = f", accuracy {latest.metrics['test_accuracy']:.1%}"
        if self._bar:
            stage = f"{training.unit} {latest.round}/{training.rounds}{self._accuracy}, {left}"
            self._bar.show(stage, latest.round, training.rounds)
        is_due = not self._bar and time.monotonic() - self._last_line >= _QUIET_S
        was_tested = not all(name.startswith("train_") for name in latest.metrics)
        if was_tested or is_due or latest.round == training.rounds:
            self._last_line = time.monotonic()
            self._print([line(f"{round_line(latest, training)}, {left}")], gap=False)


def round_line(result: Round, training: Training) -> str:
    names = sorted(result.metrics, key=lambda name: name.startswith("train_"))
    parts = [
        f"accuracy {result.metrics[name]:.1%}"
        if name == "test_accuracy"
        else f"{name.replace('_', ' ', 1)} {result.metrics[name]:.4g}"
        for name in names
    ]
    if training.mode == "clients":
        parts.append(f"simulated {timedelta(seconds=round(min(result.clock_s, 1e13)))}")
    return f"{training.unit} {result.round}/{training.rounds}: {', '.join(parts)}"
