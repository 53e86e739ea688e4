"""Reads the keys of `mode: clients`, in PyramidFL's, Oort's or FedScale's dialect."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gpucheck.model.training import Training
from gpucheck.train.clients import keys
from gpucheck.train.clients.settings import ClientsSettings
from gpucheck.train.config.job_config import JobConfig
from gpucheck.train.config.models import DEFAULT_FOLDERS, DEFAULT_MODELS, check_model

_OORT_KEYS = ("round_", "pacer_", "exploration_", "blacklist_", "clip_", "cut_", "sample_window")


class ClientsConfig(JobConfig[ClientsSettings]):
    settings_type = ClientsSettings
    other_names, spellings, ignored_keys = keys.OTHER_NAMES, keys.SPELLINGS, keys.NO_EFFECT

    def resolve(self) -> ClientsSettings:
        """Take the stated dialect, or else the one whose key names the file uses more."""
        if "dialect" in self.given:
            self._why = "as the config states"
            return self._in_dialect(self.given["dialect"])
        pyramidfl, fedscale = self._in_dialect("pyramidfl"), self._in_dialect("fedscale")
        pyramidfl_names = sorted(self.written_names & keys.ONLY_IN_PYRAMIDFL)
        fedscale_names = sorted(self.written_names & keys.ONLY_IN_FEDSCALE)
        if len(pyramidfl_names) != len(fedscale_names):
            names = max(pyramidfl_names, fedscale_names, key=len)
            self._why = f"inferred from {', '.join(names)}"
            return fedscale if names is fedscale_names else pyramidfl
        self._why = "the default"
        if doubt := self._doubt(pyramidfl, fedscale, [*fedscale_names, *pyramidfl_names]):
            self.mistakes.append(f"dialect: set it to pyramidfl, oort or fedscale, as {doubt}")
        return pyramidfl

    def conflicts(self, settings: ClientsSettings) -> Iterator[str]:
        yield from check_model(settings.task, settings.model)
        if not settings.task and settings.data_set != "digits" and not settings.data_dir:
            yield f"data_dir: it is needed for {settings.data_set}"
        if "data_dir" in self.given and not ("data_set" in self.names or settings.task):
            yield "data_set: it is needed beside data_dir, as the default is digits"
        for low, high in (("filter_less", "filter_more"), ("dropout_low", "dropout_high")):
            if getattr(settings, low) > getattr(settings, high):
                yield f"{low}: it is above {high}"
        may_be_off = () if settings.dialect == "fedscale" else ("yogi_beta2",)
        for key in ("yogi_beta", "yogi_beta2"):
            if (beta := getattr(settings, key)) < 0 and (beta != -1 or key not in may_be_off):
                yield f"{key}: in the {settings.dialect} dialect it must be from 0 to 1"

    def unused(self, settings: ClientsSettings) -> Iterator[str]:
        # A resolved config spells out every default, and those deserve no notice.
        usual = ClientsSettings(**_defaults(settings.dialect, settings.model))
        for key, reason in _unused_keys(settings).items():
            if key in self.given and self.given[key] != getattr(usual, key):
                yield f"{key} has no effect {reason}"

    def needed_paths(self) -> dict[str, str]:
        is_built_in = self.settings.data_set == "digits"
        return (replace(self.settings, data_dir=None) if is_built_in else self.settings).paths()

    def new_record(self) -> Training:
        return replace(super().new_record(), dialect=self.settings.dialect)

    def describe(self) -> str:
        settings = self.settings
        what = settings.task or f"{settings.model} on {settings.data_set}"
        text = f"{what}; dialect: {settings.dialect}, {self._why}"
        if settings.gradient_policy == "yogi":
            text += "; YoGi's beta1 is {:g} and beta2 is {:g}".format(*settings.yogi_betas)
        return text

    def _in_dialect(self, dialect: str) -> ClientsSettings:
        data_set = self.given.get("data_set", "digits")
        model = self.given.get("model", DEFAULT_MODELS.get(data_set, "shufflenet_v2_x2_0"))
        values = {"model": model, "data_dir": DEFAULT_FOLDERS.get(data_set)} | self.given
        if values.get("task") == "cv":  # those systems' name for the built-in image tasks
            del values["task"]
        return self.make_settings(_defaults(dialect, model) | values | {"dialect": dialect})

    def _doubt(
        self, pyramidfl: ClientsSettings, fedscale: ClientsSettings, tied_names: list[str]
    ) -> str | None:
        """Say how the two readings differ, if the config gives reason to take either."""
        if fedscale.yogi_beta2 == -1:  # which only PyramidFL allows
            return None
        is_yogi = fedscale.gradient_policy == "yogi"
        has_betas = self.given.keys() & {"yogi_beta", "yogi_beta2"}
        if is_yogi and has_betas and pyramidfl.yogi_betas != fedscale.yogi_betas:
            return "PyramidFL and FedScale give yogi_beta and yogi_beta2 opposite meanings"
        settled = self.given.keys() | _unused_keys(pyramidfl).keys()
        differing = [key for key in keys.FEDSCALE_DEFAULTS if key not in settled]
        differing += ["YoGi's first step"] * is_yogi
        differing += ["Oort's selection"] * (fedscale.sample_mode == "oort")
        has_clock = fedscale.device_conf_file or fedscale.device_avail_file
        differing += ["the clients' speeds"] * bool(has_clock or fedscale.enable_adapt_local_epoch)
        if not (tied_names and differing):
            return None
        return (
            f"the file has as many of FedScale's key names as of PyramidFL's "
            f"({', '.join(tied_names)}), and they differ in {', '.join(differing)}"
        )


def _defaults(dialect: str, model: str) -> dict[str, Any]:
    """Give the defaults that differ from those of ClientsSettings."""
    if dialect == "fedscale":
        return keys.FEDSCALE_DEFAULTS
    cost = next((cost for family, cost in keys.RELATIVE_COST.items() if family in model), 1)
    return {"clock_factor": ClientsSettings().clock_factor * cost}


def _unused_keys(settings: ClientsSettings) -> dict[str, str]:
    """Give each key that these settings never read, with the reason."""
    reasons: dict[str, str] = {}
    all_keys = settings.__struct_fields__
    if settings.data_map_file and not settings.enforce_random:
        reasons |= dict.fromkeys(("num_clients", "dirichlet_alpha"), "beside a client map")
    if settings.dialect == "fedscale":
        reasons |= dict.fromkeys(("model_size", "clock_factor"), "in the fedscale dialect")
    if settings.gradient_policy != "yogi":
        reasons |= {key: "without yogi" for key in all_keys if key.startswith("yogi_")}
    if settings.sample_mode != "oort":
        reasons |= {key: "without oort" for key in all_keys if key.startswith(_OORT_KEYS)}
    if settings.data_set == "digits" and not settings.task:
        reasons["data_dir"] = "with digits"
    return reasons
