"""Passes gpucheck's signals on to the user's job, even while a full pipe blocks its output."""

import queue
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gpucheck.runtime.launcher.command_launch import CommandLaunch

_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def notices_ignored() -> AbstractContextManager[None]:
    """Ignore SIGUSR1 and SIGUSR2, which are meant for the job, while there is no job."""
    return _handled(_NOTICES, lambda _: None)


@contextmanager
def passed_on(launch: CommandLaunch) -> Iterator[None]:
    """Pass signals to the job. Raise KeyboardInterrupt once it is no longer worth waiting for."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def receive(number: int) -> None:
        is_insistent = number == signal.SIGINT and launch.was_interrupted
        if is_insistent or (number in _ENDINGS and not launch.has_started):
            raise KeyboardInterrupt
        if number in _ENDINGS and not launch.was_interrupted:
            launch.was_interrupted = True
            deadline.start()
        if launch.has_started:
            waiting.put(number)

    def send() -> None:  # not in the handler, which may have interrupted another send
        for number in iter(waiting.get, None):
            launch.send_signal(number)

    # At the deadline, gpucheck presses Ctrl-C again itself.
    main_thread = threading.get_ident()
    deadline = threading.Timer(
        launch.options.timeout_s, signal.pthread_kill, [main_thread, signal.SIGINT]
    )
    threading.Thread(target=send, daemon=True).start()
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    endings = [ending for ending in _ENDINGS if ending != signal.SIGHUP or not is_under_nohup]
    with _handled([*endings, *_NOTICES], receive):
        try:
            yield
        finally:
            deadline.cancel()
            waiting.put(None)


def end(launch: CommandLaunch) -> None:
    """Tell the job to end, as SIGTERM to gpucheck would. Only within `passed_on`."""
    if launch.was_interrupted:
        return
    if _receives_signals():
        signal.raise_signal(signal.SIGTERM)
    else:
        launch.was_interrupted = True
        launch.send_signal(signal.SIGTERM)


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    earlier = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in (numbers if _receives_signals() else ())
    }
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)


def _receives_signals() -> bool:
    """Whether this is the main thread. A program may call the API from any thread."""
    return threading.current_thread() is threading.main_thread()
