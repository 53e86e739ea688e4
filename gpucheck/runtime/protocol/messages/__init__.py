"""Every message, under one name. Each travels on a Channel, as a line of JSON."""

from gpucheck.runtime.protocol.messages.agents import *  # noqa: F403
from gpucheck.runtime.protocol.messages.jobs import *  # noqa: F403
