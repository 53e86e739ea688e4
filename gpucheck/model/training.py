"""What a training run reports."""

from msgspec import Struct, field

CHECKPOINT_FILE, MODEL_FILE = "checkpoint.safetensors", "model.safetensors"


class Round(Struct, kw_only=True, frozen=True):
    round: int
    clock_s: float  # both times are totals so far
    wall_s: float
    metrics: dict[str, float]
    clients: list[int]  # those that trained, numbered from 1
    non_finite: int = 0
    failed: int = 0

    @property
    def updates(self) -> int:
        return len(self.clients) - self.non_finite - self.failed


class Mishap(Struct, frozen=True):
    """An exception on a rank."""

    error: str
    traceback: list[str] = field(default_factory=list)
    is_bad_input: bool = False


class DeviceCheck(Struct, kw_only=True, frozen=True):
    host: str
    rank: int
    gpu: str | None
    error: str | None


class Training(Struct, kw_only=True):
    output_dir: str | None = None  # None: the run never got as far as a launch
    dialect: str
    rounds: int
    history: list[Round] = field(default_factory=list)
    validation: list[DeviceCheck] = field(default_factory=list)  # of the latest launch
    restarts: int = 0
    checkpoint_round: int | None = None
