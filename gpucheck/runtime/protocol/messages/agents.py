"""What the launcher asks of an agent, and what the agent answers."""

from msgspec import Struct

from gpucheck.model.facts import Counters, HostFacts
from gpucheck.model.network import Outcome
from gpucheck.model.trial import Exercise, PeerCopies, Trial
from gpucheck.runtime.protocol.messages.jobs import FilePart, Job, JobEvent, Message

# An agent's first line is this and its build. It must never change: it is how versions meet.
GREETING = b"gpucheck-agent "
HEARTBEAT_S = 1.0
FACTS_REQUEST_ID = 0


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


class CountResent(Message):
    """Asks a host about the stream that it last sent for a MeasureSpeed."""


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


class LinkLayers(Message):
    names: list[str]


class LayerPart(Message):
    """The next piece of a layer's archive."""

    data: bytes
    is_first: bool


class InstallLayer(Message):
    name: str
    sha256: str
    peer: Peer | None = None  # which has the archive; None if the launcher has sent it


class FindPort(Message):
    pass


class EndJobs(Message):
    pass


Request = (
    SendFacts
    | Listen
    | Dial
    | MeasureSpeed
    | CountResent
    | StopListening
    | TryGpus
    | CopyBetweenGpus
    | ReadAgain
    | ExpectRanks
    | PutFile
    | LinkLayers
    | InstallLayer
    | FindPort
    | EndJobs
)
Order = Heartbeat | Spawn | TellRanks | LayerPart  # these get no reply


class Asked(Message):
    id: int  # its reply carries it back, so that a late one cannot answer a later request
    request: Request


ToAgent = Begin | Asked | Order


# Agent to launcher


class FactsReady(Message):
    """Announces the first large message. If only this arrives, large packets are dropped."""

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


class Resent(Message):
    sent_packets: int
    resent_packets: int


class Tried(Message):
    trials: list[Trial]


class Copied(Message):
    copies: PeerCopies


class ReadAgainReply(Message):
    counters: Counters | None
    error: str = ""


class Linked(Message):
    lacking: list[str]
    cache_id: str
    glibc: tuple[int, ...] = ()
    free_bytes: int = 0
    error: str = ""


class Installed(Message):
    error: str = ""


class FreePort(Message):
    port: int


class Done(Message):
    pass


class FromJob(Message):
    job_id: int
    event: JobEvent


_TestReply = Listening | Dialled | Speed | Resent | Tried | Copied | ReadAgainReply
Reply = Facts | _TestReply | Linked | Installed | FreePort | Done


class Answered(Message):
    id: int
    reply: Reply


FromAgent = Heartbeat | FactsReady | Answered | FromJob
