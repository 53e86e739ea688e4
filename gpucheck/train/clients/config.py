"""The keys of `mode: clients`, in PyramidFL's, Oort's or FedScale's dialect."""

from collections.abc import Iterator
from typing import Any

from gpucheck.train.clients import keys
from gpucheck.train.config.job_keys import JobKeys, Pairs, check_model, with_full_paths
from gpucheck.train.config.settings import Settings

_OORT_KEYS = ("round_", "pacer_", "exploration_", "blacklist_", "clip_", "cut_", "sample_window")


class JobConf(JobKeys):
    settings: Settings

    def __init__(self, written: Pairs, overrides: Pairs, defaults: dict[str, Any]) -> None:
        super().__init__(Settings, keys.OTHER_NAMES, keys.NO_EFFECT)
        given = self.read(written + overrides)
        dialect = given.get("dialect") or _infer_dialect({key for key, _ in written})
        values = _defaults(dialect) | defaults | given
        self.settings = Settings(**_completed(values | {"dialect": dialect}))
        self.mistakes += self._conflicts()
        if "data_dir" in given and not ("data_set" in self.names or self.settings.task):
            self.mistakes.append("data_set: it is needed beside data_dir, as the default is digits")
        self.notices += self._unused(given)

    def needed_paths(self) -> Iterator[tuple[str, str]]:
        for key, path in self.settings.paths().items():
            if key != "data_dir" or self.settings.data_set != "digits":
                yield key, path

    def _conflicts(self) -> Iterator[str]:
        own = self.settings
        yield from check_model(own.task, own.model)
        if not own.task and own.data_set != "digits" and not own.data_dir:
            yield f"data_dir: it is needed for {own.data_set}"
        for low, high in (("filter_less", "filter_more"), ("dropout_low", "dropout_high")):
            if getattr(own, low) > getattr(own, high):
                yield f"{low}: it is above {high}"
        may_be_off = () if own.dialect == "fedscale" else ("yogi_beta2",)
        for key in ("yogi_beta", "yogi_beta2"):
            if (beta := getattr(own, key)) < 0 and (beta != -1 or key not in may_be_off):
                yield f"{key}: in the {own.dialect} dialect it must be from 0 to 1"

    def _unused(self, given: dict[str, Any]) -> Iterator[str]:
        own = self.settings
        reasons: dict[str, str] = {}
        if own.data_map_file and not own.enforce_random:
            reasons |= dict.fromkeys(("num_clients", "dirichlet_alpha"), "beside a client map")
        if own.dialect == "fedscale":
            reasons |= dict.fromkeys(("model_size", "clock_factor"), "in the fedscale dialect")
        if own.gradient_policy != "yogi":
            reasons |= {key: "without yogi" for key in given if key.startswith("yogi_")}
        if own.sample_mode != "oort":
            reasons |= {key: "without oort" for key in given if key.startswith(_OORT_KEYS)}
        if own.data_set == "digits" and not own.task:
            reasons["data_dir"] = "with digits"
        # A resolved config spells out every default, and those deserve no notice.
        usual = Settings(
            **_completed({"dialect": own.dialect, "model": own.model} | _defaults(own.dialect))
        )
        for key, reason in reasons.items():
            if key in given and given[key] != getattr(usual, key):
                yield f"{key} has no effect {reason}"


def _defaults(dialect: str) -> dict[str, Any]:
    return keys.FEDSCALE_DEFAULTS if dialect == "fedscale" else {}


def _infer_dialect(names: set[str]) -> str:
    is_fedscale = len(names & keys.ONLY_IN_FEDSCALE) > len(names & keys.ONLY_IN_PYRAMIDFL)
    return "fedscale" if is_fedscale else "pyramidfl"


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """Defaults that depend on other keys."""
    data_set = values.get("data_set", "digits")
    if values.get("task") == "cv":
        del values["task"]
    model = values.setdefault("model", keys.DEFAULT_MODELS.get(data_set, "shufflenet_v2_x2_0"))
    values.setdefault("data_dir", keys.DEFAULT_FOLDERS.get(data_set))
    if values["dialect"] != "fedscale":
        cost = next((cost for family, cost in keys.RELATIVE_COST.items() if family in model), 1)
        values.setdefault("clock_factor", Settings().clock_factor * cost)
    return with_full_paths(values)
