"""What the launcher tells a training rank, and what the rank reports back."""

import traceback

from msgspec import Struct, field

from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.training import Round
from gpucheck.runtime.protocol.errors import describe
from gpucheck.runtime.protocol.messages import Message
from gpucheck.train.sites.settings import AnySettings

_FRAMES = 8


class TrainOrder(Struct):
    settings: AnySettings
    module_folders: list[str]
    devices: list[int]  # a number for each rank's
    least_devices: int
    sites: list[str]  # each rank's; empty in clients mode
    first_address: str  # of rank 0, on the planned network


class Mishap(Struct, frozen=True):
    """An exception on a rank."""

    error: str
    traceback: list[str] = field(default_factory=list)
    is_bad_input: bool = False


def mishap_of(error: BaseException) -> Mishap:
    if isinstance(error, InputError):
        return Mishap(error.args[0][:1000], list(error.args[1:]), is_bad_input=True)
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    lines = [f"{one.filename}:{one.lineno}, in {one.name}: {one.line}" for one in frames]
    return Mishap(describe(error), lines)


class Validated(Message):
    rank: int
    mishap: Mishap | None


class Started(Message):
    description: str


class SiteStarted(Message):
    rank: int
    rows: int
    is_on_gpu: bool


class SiteDone(Message):
    rank: int
    pushes: int
    late_pushes: int
    finished_s: float


class Noticed(Message):
    finding: Finding


class RoundDone(Message):
    result: Round


class WorkFailed(Message):
    rank: int
    work: str  # a client of a round, or a test
    mishap: Mishap


class Crashed(Message):
    """Comes before Failed, with what only a training rank knows."""

    rank: int
    mishap: Mishap
    device_works: bool


class Stopped(Message):
    cause: Cause
    reason: str
    fix: str = ""


SiteEvent = SiteStarted | SiteDone | Noticed
TrainEvent = Validated | Started | RoundDone | WorkFailed | Crashed | Stopped | SiteEvent
