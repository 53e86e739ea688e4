"""The policy file: thresholds, expectations and ignored ids. docs/preflight.md describes it."""

from typing import Annotated

from msgspec import Meta, Struct

from gpucheck.model.causes import Cause

POLICY_SCHEMA = 1

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Ratio = Annotated[float, Meta(ge=0, lt=1)]


class Thresholds(Struct, frozen=True, forbid_unknown_fields=True):
    temperature_margin_c: Amount = 5
    xid_lookback_hours: Amount = 2
    retired_pages: Amount = 10
    nvlink_crc_errors_per_s: Amount = 100
    shm_mib: Amount = 1024
    open_files: Amount = 1024
    slow_gpu_ratio: Ratio = 0.75
    slow_link_ratio: Ratio = 0.5
    ceiling_ratio: Ratio = 0.1


class Expectations(Struct, frozen=True, forbid_unknown_fields=True):
    gpus_per_host: Annotated[int, Meta(ge=1)] | None = None
    gpu_model: Annotated[str, Meta(pattern=r"\S")] | None = None
    busbw_gb_s: Amount | None = None
    memory_gb_s: Amount | None = None
    host_to_device_gb_s: Amount | None = None


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int = POLICY_SCHEMA
    ignore: frozenset[Cause] = frozenset()
    thresholds: Thresholds = Thresholds()
    expect: Expectations = Expectations()
