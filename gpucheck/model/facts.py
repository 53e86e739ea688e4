"""What was read on each host, before any judging."""

from msgspec import Struct, field


class ReadError(Struct, frozen=True):
    text: str
    nvml_code: int | None = None


class Reading(Struct, kw_only=True):
    """A record filled call by call in a child process, which may hang or crash on the way."""

    errors: dict[str, ReadError] = field(default_factory=dict)  # by field name
    stuck_in: str | None = None  # the field whose call never returned
    crashed: bool = False


class Driver(Reading):
    loaded: bool = False
    gpu_count: int | None = None
    version: str | None = None
    cuda_version: tuple[int, int] | None = None


class Gpu(Reading):
    index: int  # NVML's, which follows PCI order and can change at boot
    opened: bool = False
    uuid: str | None = None
    pci: str | None = None
    name: str | None = None
    compute_capability: tuple[int, int] | None = None
    free_bytes: int | None = None
    uncorrected_ecc_errors: int | None = None
    mig_enabled: bool | None = None
    compute_mode: int | None = None
    process_ids: list[int] | None = None
    pcie_generation: int | None = None  # the most that card and slot allow
    pcie_lanes: int | None = None
    nvlink_peers: list[str] = field(default_factory=list)  # the far end of each active link

    @property
    def label(self) -> str:
        return self.pci or self.uuid or f"index {self.index}"


class PciGpu(Struct, frozen=True):
    address: str
    driver: str | None


class Nccl(Reading):
    path: str | None = None
    version: tuple[int, int, int] | None = None


class Mpi(Struct, frozen=True):
    mpirun: str
    library: str | None


class Software(Struct, kw_only=True):
    gpucheck: str
    python: str
    packages: dict[str, str]  # CuPy, CUDA and NCCL distributions, with their versions
    nccl: Nccl | None  # loaded only beside GPUs
    mpi: Mpi | None


class Nic(Struct, frozen=True):
    name: str
    addresses: list[str]  # IPv4 with prefix length; NCCL can use only the first
    running: bool
    mtu: int
    speed_mbit_s: int | None


class Route(Struct, frozen=True):
    destination: str
    interface: str
    metric: int = 0


class RdmaPort(Struct, frozen=True):
    name: str  # DEVICE:PORT
    active: bool
    rate_gbit_s: float


class HostFacts(Struct, kw_only=True):
    hostname: str
    boot_id: str
    network_namespace: str
    cpu_count: int
    driver: Driver
    gpus: list[Gpu]
    pci_gpus: list[PciGpu] | None  # None where sysfs shows no PCI bus
    confined: bool  # in a container or a scheduler's job, which may hide GPUs that sysfs lists
    cuda_env: dict[str, str]
    software: Software
    nics: list[Nic]  # in the kernel's order, which is NCCL's
    routes: list[Route]
    ssh_address: str | None
    home: str = "/"
    rdma_ports: list[RdmaPort] = field(default_factory=list)


class ContactFailure(Struct, kw_only=True, frozen=True):
    """How the connection to a host's agent ended early."""

    stage: str = ""
    greeted_as: str | None = None  # the agent's version, if it got that far
    exit_status: int | None = None
    silent_s: float | None = None
    stderr: list[str] = field(default_factory=list)


class Trial(Struct, kw_only=True, frozen=True):
    """One GPU's checked computation and one-rank NCCL run."""

    uuid: str
    passed: bool
    stage: str
    error: str | None = None  # None for a failed trial means that it timed out
    output: list[str] = field(default_factory=list)


class Host(Struct, kw_only=True):
    host: str  # as listed
    name: str  # unique in a run: the hostname, if it is known and no other host has it
    hostname: str | None = None
    aliases: list[str] = field(default_factory=list)
    user: str | None = None
    port: int | None = None
    slots: int | None = None
    local: bool = False
    listed_address: str | None = None  # where the listed name leads
    facts: HostFacts | None = None
    failure: ContactFailure | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def known(self) -> HostFacts:
        """The facts of a host that is known to have answered."""
        assert self.facts is not None
        return self.facts
