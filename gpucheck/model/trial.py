"""The work that each GPU is given before a job, and what came of it."""

from msgspec import Struct, field


class Exercise(Struct, frozen=True):
    """The memory test and the load that preflight adds to a GPU's trial."""

    memory_limit_bytes: int | None  # None: most of what is free
    load_s: float


class Load(Struct, kw_only=True):
    """What NVML showed while the GPU was working."""

    samples: int = 0
    slowdown_samples: int = 0  # the hardware was holding the clocks down
    clock_reasons: int = 0  # every one that was seen
    hottest_c: int | None = None
    pcie_generation: int | None = None  # the highest seen during copies
    pcie_lanes: int | None = None  # likewise


class Figures(Struct, kw_only=True, frozen=True):
    tested_bytes: int
    memory_gb_s: float
    host_to_device_gb_s: float
    matmul_tflop_s: float
    load: Load


class Trial(Struct, kw_only=True, frozen=True):
    """One GPU's checked computation, one-rank NCCL run and, in preflight, exercise."""

    uuid: str
    passed: bool
    stage: str
    error: str | None = None  # None for a failed trial means that it timed out
    output: list[str] = field(default_factory=list)
    figures: Figures | None = None


class PeerCopy(Struct, frozen=True):
    source: str  # UUIDs
    target: str
    wrong: int | None = None  # None: it never finished


class PeerCopies(Struct, kw_only=True, frozen=True):
    """Direct copies among one host's GPUs; pairs with no direct path are not listed."""

    copies: list[PeerCopy]
    finished: bool
    error: str | None = None  # None for unfinished copies means that they timed out
