"""What a rank hands to the trainer of either mode, and what it expects of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from gpucheck.collectives.communicator import Communicator
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.model.job import StepKind
from gpucheck.model.training import Round
from gpucheck.train import checkpoint
from gpucheck.train.arrays import State
from gpucheck.train.config.local_paths import with_local_paths
from gpucheck.train.data.rows import Rows, read_rows
from gpucheck.train.sites.settings import SITE, SiteSettings
from gpucheck.train.sites.site_schema import Holding, SiteSchema, Source

if TYPE_CHECKING:
    from mpi4py import MPI


class StopError(Exception):
    """Raised on every site at once, for a fault that is no host's."""

    def __init__(self, cause: Cause, reason: str, fix: str) -> None:
        self.cause, self.reason, self.fix = cause, reason, fix


class Observer(Protocol):
    def begin(self, stage: str, kind: StepKind = "work") -> None:
        """Every site calls this equally often, so the one that is behind can be found."""

    def detail(
        self, stage: str, kind: StepKind = "work", *, is_unwatched: bool = False
    ) -> None: ...

    def beat(self) -> None: ...

    def finished(self, result: Round) -> None: ...

    def save(self, name: str, data: bytes) -> None: ...

    def notice(self, finding: Finding) -> None: ...

    def site_done(self, pushes: int, late_pushes: int, finished_s: float) -> None: ...


@dataclass(frozen=True)
class Place:
    name: str
    number: int  # its position among the sites, whichever rank it is
    rank: int
    site_count: int
    gpu: str | None
    has_nccl: bool
    first_address: str
    cores: int

    def share_of(self, path: str | None) -> slice:
        return slice(None) if SITE in (path or "") else slice(self.number, None, self.site_count)


class Trainer(Protocol):
    """Making one reads the site's rows."""

    holding: Holding
    is_on_gpu: bool

    def prepare(self, schema: SiteSchema, saved: bytes) -> None:
        """Builds the model, tries it on the device, and restores the checkpoint if there is one."""

    def describe(self) -> str: ...

    def run(self, comm: Communicator, group: "MPI.Intracomm") -> None: ...


def read_file(
    settings: SiteSettings, key: str, place: Place, share: slice, beat: Callable[[], object]
) -> Rows:
    path = with_local_paths(settings, place.name).paths()[key]
    return read_rows(path, share, settings.label_column, beat)


def source_of(rows: Rows, written_path: str | None, /, **changes: int) -> Source:
    source = Source(
        path=rows.path,
        is_private=SITE in str(written_path),
        rows=len(rows.labels),
        checksum=rows.checksum,
        kind="LIBSVM" if rows.is_sparse else "CSV",
        width=rows.features.shape[1],
        names=rows.names,
        label_column=rows.label_column,
        two_classes=(
            "-1 and 1" if rows.had_minus_one else "from 0" if (rows.labels != 1).any() else "either"
        ),
    )
    return msgspec.structs.replace(source, **changes)


def unclaimed_file(settings: SiteSettings, place: Place) -> str | None:
    """That of the site after the last, which suggests that there are too few ranks."""
    if settings.sites or SITE not in (settings.train_data or ""):
        return None
    path = str(with_local_paths(settings, str(place.site_count)).train_data)
    return path if Path(path).is_file() else None


def encode(
    settings: SiteSettings, schema: SiteSchema, history: list[Round], arrays: State
) -> bytes:
    progress = checkpoint.Progress(msgspec.to_builtins(settings), schema.fingerprint, history)
    return checkpoint.encode(progress, arrays)


def decode(saved: bytes, schema: SiteSchema) -> tuple[list[Round], State]:
    progress, arrays = checkpoint.decode(saved)
    if progress.fingerprint != schema.fingerprint:
        raise InputError("the checkpoint is from a run with other sites or other rows")
    return progress.history, arrays
