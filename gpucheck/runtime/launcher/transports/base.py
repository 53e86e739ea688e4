"""What every way to reach a host provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping

from gpucheck.model.facts import Access, TransportError


class Transport(ABC):
    """Runs a program on one host, with its stdin and stdout carried to this one."""

    access: Access  # how a fix reaches the host
    is_local = False  # the program is a plain child of this process

    @abstractmethod
    def command(self, program: list[str]) -> list[str]:
        """Return the command to run here, so that `program` runs there with the same words."""

    def env(self) -> Mapping[str, str]:
        """Return the environment for that command."""
        return os.environ

    def diagnose(self, exit_status: int | None, stderr: str) -> TransportError | None:
        """Say why the command failed, or return None if the failure was the program's."""
        return None
