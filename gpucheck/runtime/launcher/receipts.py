"""Counts what passes between the launcher and one agent about the user's job.

A connection may drop at any point, so each side sends again what the other has not acknowledged.
"""

import time
from collections import deque

from gpucheck.runtime.protocol import messages

_CLOCK_READINGS = 600


class Receipts:
    def __init__(self) -> None:
        self.dealt_with = 0  # the number of the latest event that the launcher is done with
        self.unacknowledged: deque[messages.TellRanks] = deque()
        self._received = self._ordered = 0
        self._clock_lags_s: deque[float] = deque(maxlen=_CLOCK_READINGS)

    def number(self, order: messages.RankOrder) -> messages.TellRanks:
        self._ordered += 1
        self.unacknowledged.append(numbered := messages.TellRanks(self._ordered, order))
        return numbered

    def on_our_clock(self, hosts_clock_s: float) -> float:
        """Go by the reading that was least held up on its way."""
        return hosts_clock_s + min(self._clock_lags_s.copy())

    def is_news(self, message: messages.FromAgent) -> bool:
        if isinstance(message, messages.Clock):
            self._clock_lags_s.append(time.monotonic() - message.now_s)
            return False
        if isinstance(message, messages.Heartbeat):
            while self.unacknowledged and self.unacknowledged[0].number <= message.acknowledged:
                self.unacknowledged.popleft()
            return False
        if isinstance(message, messages.FromJob) and message.number:
            if message.number <= self._received:
                return False
            self._received = message.number
        return True
