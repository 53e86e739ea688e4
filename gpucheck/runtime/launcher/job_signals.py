"""Passes gpucheck's signals on to the user's job, even while a full pipe blocks its output."""

import queue
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from gpucheck.runtime.launcher.command_launch import CommandLaunch

NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    earlier = {own: signal.signal(own, lambda number, _: handler(number)) for own in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)


@contextmanager
def passed_on(launch: CommandLaunch) -> Iterator[None]:
    """Raises KeyboardInterrupt when the job is not to be waited for any longer."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def receive(number: int) -> None:
        is_insistent = number == signal.SIGINT and launch.was_interrupted
        if (
            number == signal.SIGALRM
            or is_insistent
            or (number in _ENDINGS and not launch.has_started)
        ):
            raise KeyboardInterrupt
        if number in _ENDINGS and not launch.was_interrupted:
            launch.was_interrupted = True
            signal.setitimer(signal.ITIMER_REAL, launch.options.timeout_s)
        if launch.has_started:
            waiting.put(number)

    def send() -> None:  # not in the handler, which may have interrupted another send
        for number in iter(waiting.get, None):
            launch.tell_ranks(number)

    threading.Thread(target=send, daemon=True).start()
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    endings = [own for own in _ENDINGS if own != signal.SIGHUP or not is_under_nohup]
    with handled([*endings, *NOTICES, signal.SIGALRM], receive):
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            waiting.put(None)
