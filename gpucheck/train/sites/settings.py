"""The settings of the modes in which each rank is a site. docs/sites.md describes them."""

from typing import Any, Literal

from msgspec import field

from gpucheck.train.config.settings import Amount, CommonSettings, Count, Settings, Threads

SITE = "{site}"


class SiteSettings(CommonSettings, kw_only=True, frozen=True):
    sites: dict[str, str] = field(default_factory=dict)  # each one's host
    train_data: str | None = None
    eval_data: str | None = None
    label_column: int | str | None = None

    @property
    def has_private_rows(self) -> bool:
        return any(SITE in path for path in self.paths().values())


class ParamservSettings(SiteSettings, kw_only=True, frozen=True, tag="paramserv"):
    rounds: Count = 10  # epochs
    threads: Threads = 1
    data_set: Literal["digits", "mnist", "fashion_mnist", "cifar10"] | None = None
    data_dir: str | None = None
    model: str = "mlp"
    loss: Literal["cross_entropy", "squared_error"] = "cross_entropy"
    task: str | None = None
    task_args: dict[str, Any] = field(default_factory=dict)
    eval_interval: Count = 1
    test_bsz: Count = 1024

    batch_size: Count = 64
    learning_rate: Amount = 0.05
    update_type: Literal["BSP", "ASP", "SBP"] = "ASP"
    num_backup_workers: Count = 1
    frequency: Literal["BATCH", "EPOCH", "NBATCHES"] = "EPOCH"
    nbatches: Count = 1
    model_averaging: bool = False
    runtime_balancing: Literal[
        "NONE", "BASELINE", "CYCLE_MIN", "CYCLE_AVG", "CYCLE_MAX", "SCALE_BATCH"
    ] = "NONE"
    weighting: bool = False
    scheme: Literal[
        "KEEP_DATA_ON_WORKER", "SHUFFLE", "REPLICATE_TO_MAX", "SUBSAMPLE_TO_MIN", "BALANCE_TO_AVG"
    ] = "KEEP_DATA_ON_WORKER"


class XgboostSettings(SiteSettings, kw_only=True, frozen=True, tag="xgboost"):
    rounds: Count = 10
    threads: Threads | None = None  # None: an equal share of the host's cores
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def asked_device(self) -> str | None:
        """In XGBoost's present spelling. The plan decides; this can only agree or conflict."""
        if (device := self.params.get("device")) is None and "gpu_id" in self.params:
            device = "cpu" if str(self.params["gpu_id"]) == "-1" else f"gpu:{self.params['gpu_id']}"
        return None if device is None else str(device).strip().lower().replace("gpu", "cuda")


AnySettings = Settings | ParamservSettings | XgboostSettings
MODES: dict[str, type[CommonSettings]] = {
    "clients": Settings,
    "paramserv": ParamservSettings,
    "xgboost": XgboostSettings,
}
