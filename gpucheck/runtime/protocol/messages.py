"""What the launcher, the agents and the ranks say to each other, as lines of JSON."""

from msgspec import Raw, Struct, json

from gpucheck.model.facts import Counters, HostFacts
from gpucheck.model.job import StepKind
from gpucheck.model.network import Outcome
from gpucheck.model.plan import Backend
from gpucheck.model.sweep import Case, Row, Sweep
from gpucheck.model.trial import Exercise, PeerCopies, Trial

# An agent's first line is this and its build. It must never change: it is how versions meet.
GREETING = b"gpucheck-agent "
HEARTBEAT_S = 1.0
RANK_SOCKET_VARIABLE = "GPUCHECK_RANK_SOCKET"
SCRATCH_FOLDER_VARIABLE = "GPUCHECK_SCRATCH_FOLDER"
SESSION_FOLDER_VARIABLE = "GPUCHECK_SESSION_FOLDER"


class Message(Struct, tag=True):
    pass


# Agent to rank


class Task(Struct):
    sweep: Sweep
    cases: list[Case]


class Program(Struct):
    """What each rank of one of gpucheck's jobs runs. The runtime never opens the payload."""

    entry_point: str  # as module:function; it is called with a RankContext and the payload
    payload: Raw
    sends_files: bool = False
    steps_often: bool = False  # thousands of times a second


def benchmark_program(tasks: list[Task]) -> Program:
    return Program("gpucheck.runtime.rank.benchmark:run", Raw(json.encode(tasks)))


class CommandOrder(Struct):
    words: list[bytes]
    folder: bytes
    env: dict[str, str | None]  # None: unset
    first_ranks: list[int]  # of each host
    is_under_slurm: bool  # which signals every process of the job itself


class Job(Message):
    backend: Backend
    world_size: int
    gpus: dict[int, str | None]  # of this host's ranks
    ranks_sharing_memory: int
    program: Program | None
    wheel_library: str | None  # the embedded libmpi; None with --mpirun
    command: CommandOrder | None = None  # in place of a program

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
    kind: StepKind = "work"
    expected_s: float = 0.0
    timeout_s: float | None = None  # in place of --timeout
    is_unwatched: bool = False  # no other rank waits for it, so it has a deadline of its own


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


class Reported(Message):
    """What a program tells its launcher. The runtime never opens it."""

    payload: Raw


class Printed(Message):
    data: bytes
    is_stderr: bool


class Cancelled(Message):
    """By Slurm."""


class Ended(Message):
    """The user's process failed, or was cut short. A negative status is a signal."""

    status: int
    was_ended_by_mpirun: bool


SweepEvent = Logging | Transport | Capped | Measured
RankEvent = (
    Joined | Step | Failed | Finished | Gone | Printed | Ended | Cancelled | SweepEvent | Reported
)


# Either way between launcher and agent


class FilePart(Message):
    name: str
    offset: int
    data: bytes
    is_last: bool


# Launcher to agent


class Begin(Message):
    token: str
    name: str
    site_mpirun: str | None
    call_timeout_s: float


class Heartbeat(Message):
    pass


class SendFacts(Message):
    pass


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


class TrialOrder(Struct):
    uuid: str
    index: int  # NVML's
    exercise: Exercise | None


class TryGpus(Message):
    orders: list[tuple[TrialOrder, dict[str, str]]]  # each with its environment
    timeout_s: float


class CopyBetweenGpus(Message):
    uuids: list[str]
    env: dict[str, str]
    timeout_s: float


class ReadAgain(Message):
    gpu_indices: list[int]
    call_timeout_s: float


class ExpectRanks(Message):
    jobs: dict[int, Job]  # by id


class Spawn(Message):
    job_id: int
    command: list[str]


class PutFile(Message):
    job_id: int
    part: FilePart


class TellRanks(Message):
    job_id: int
    signal: int  # 0: start


class FindPort(Message):
    pass


class EndJobs(Message):
    pass


Request = (
    Heartbeat
    | SendFacts
    | Listen
    | Dial
    | MeasureSpeed
    | StopListening
    | TryGpus
    | CopyBetweenGpus
    | ReadAgain
    | ExpectRanks
    | Spawn
    | PutFile
    | TellRanks
    | FindPort
    | EndJobs
)


# Agent to launcher


class FactsReady(Message):
    """The facts are the first large message. If only this arrives, large packets are dropped."""

    hostname: str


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


class Copied(Message):
    copies: PeerCopies


class ReadAgainReply(Message):
    counters: Counters | None
    error: str = ""


class FreePort(Message):
    port: int


class Done(Message):
    pass


class Output(Message):
    line: str
    is_unasked: bool = False  # from NCCL's log, only in case the job fails


class Exited(Message):
    status: int


class FromRank(Message):
    rank: int
    event: RankEvent


class Suspended(Message):
    ranks: list[int]


JobEvent = Output | Exited | FromRank | Suspended | FilePart
Heard = RankEvent | Output | FilePart  # what a launch passes on


class FromJob(Message):
    job_id: int
    event: JobEvent


Reply = (
    Heartbeat
    | FactsReady
    | Facts
    | Listening
    | Dialled
    | Speed
    | Tried
    | Copied
    | ReadAgainReply
    | FreePort
    | Done
    | FromJob
)
