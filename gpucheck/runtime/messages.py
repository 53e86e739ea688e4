"""What the launcher, the agents and the ranks say to each other, as lines of JSON."""

from msgspec import Struct, field

from gpucheck.model.facts import HostFacts, Trial
from gpucheck.model.network import Outcome
from gpucheck.model.plan import Backend
from gpucheck.model.sweep import Case, Row, Sweep

# An agent's first line is this and its build. It must never change: it is how versions meet.
GREETING = b"gpucheck-agent "
HEARTBEAT_S = 1.0
RANK_SOCKET_VARIABLE = "GPUCHECK_RANK_SOCKET"
SCRATCH_FOLDER_VARIABLE = "GPUCHECK_SCRATCH_FOLDER"


class Message(Struct, tag=True):
    pass


# Agent to rank


class Job(Message):
    backend: Backend
    world_size: int
    gpus: dict[int, str | None]  # of this host's ranks
    ranks_sharing_memory: int
    sweep: Sweep
    cases: list[Case]
    wheel_library: str | None  # the embedded libmpi; None with --mpirun

    @property
    def spans_hosts(self) -> bool:
        return len(self.gpus) < self.world_size


# Rank to launcher, by way of its agent


class Joined(Message):
    rank: int
    pid: int


class Step(Message):
    number: int  # counts up alike on every rank
    stage: str
    expected_s: float = 0.0
    timeout_s: float | None = None  # in place of --timeout


class Logging(Message):
    path: str  # of NCCL's log
    echo: str | None  # a pattern for the lines that the user asked to see


class Transport(Message):
    """Sent for a rank by its agent, from NCCL's log."""

    name: str


class Capped(Message):
    max_bytes: int


class Measured(Message):
    row: Row


class Failed(Message):
    error: str


class Finished(Message):
    pass


class Gone(Message):
    """Sent for a rank by its agent, when its socket closes."""


RankEvent = Joined | Step | Logging | Transport | Capped | Measured | Failed | Finished | Gone


# Launcher to agent


class Begin(Message):
    token: str
    name: str
    site_mpirun: str | None
    call_timeout_s: float


class Heartbeat(Message):
    stopped_ranks: list[int] = field(default_factory=list)


class Listen(Message):
    addresses: list[str]


class Peer(Struct):
    label: str  # the name it was given in Begin
    address: str
    port: int


class Dial(Message):
    peers: list[Peer]
    timeout_s: float


class MeasureSpeed(Message):
    peer: Peer
    duration_s: float


class StopListening(Message):
    pass


class TryGpus(Message):
    env_by_uuid: dict[str, dict[str, str]]
    timeout_s: float


class ExpectRanks(Message):
    job: Job


class Spawn(Message):
    command: list[str]


Request = Heartbeat | Listen | Dial | MeasureSpeed | StopListening | TryGpus | ExpectRanks | Spawn


# Agent to launcher


class Facts(Message):
    facts: HostFacts


class Listening(Message):
    ports: dict[str, int]  # by address


class DialResult(Struct):
    outcome: Outcome
    detail: str = ""
    source_address: str | None = None


class Dialled(Message):
    results: list[DialResult]


class Speed(Message):
    gbit_s: float


class Tried(Message):
    trials: list[Trial]


class Done(Message):
    pass


class Output(Message):
    line: str


class Exited(Message):
    status: int


class FromRank(Message):
    rank: int
    event: RankEvent


Reply = Heartbeat | Facts | Listening | Dialled | Speed | Tried | Done | Output | Exited | FromRank
