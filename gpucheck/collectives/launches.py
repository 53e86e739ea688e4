"""A launch is a call without arguments that starts an operation; the timing loop runs these."""

from collections.abc import Callable

Launch = Callable[[], object]


def in_turn(*launches: Launch) -> Launch:
    def launch_all() -> None:
        for launch in launches:
            launch()

    return launch_all
