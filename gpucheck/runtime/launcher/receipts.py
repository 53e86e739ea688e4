"""Counts what passes between the launcher and one agent about the user's job.

A connection may drop at any point, so each side sends again what the other has not acknowledged.
"""

from collections import deque

from gpucheck.runtime.protocol import messages


class Receipts:
    def __init__(self) -> None:
        self.dealt_with = 0  # the number of the latest event that the launcher is done with
        self.unacknowledged: deque[messages.TellRanks] = deque()
        self._received = self._ordered = 0

    def number(self, order: messages.RankOrder) -> messages.TellRanks:
        self._ordered += 1
        self.unacknowledged.append(numbered := messages.TellRanks(self._ordered, order))
        return numbered

    def is_news(self, message: messages.FromAgent) -> bool:
        if isinstance(message, messages.Heartbeat):
            while self.unacknowledged and self.unacknowledged[0].number <= message.acknowledged:
                self.unacknowledged.popleft()
            return False
        if isinstance(message, messages.FromJob) and message.number:
            if message.number <= self._received:
                return False
            self._received = message.number
        return True
