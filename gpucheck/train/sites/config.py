"""The keys of `mode: paramserv` and `mode: xgboost`."""

import re
from collections.abc import Iterator
from typing import Any

from gpucheck.inputs.hostfile import parse_host_list
from gpucheck.model.errors import InputError
from gpucheck.train.clients import keys
from gpucheck.train.config.job_keys import JobKeys, Pairs, check_model, with_full_paths
from gpucheck.train.sites.settings import SITE, ParamservSettings, SiteSettings, XgboostSettings

PARAMSERV_NAMES = {
    "epochs": "rounds",
    "batchsize": "batch_size",
    "utype": "update_type",
    "freq": "frequency",
    "weighing": "weighting",
    "modelAvg": "model_averaging",
    "model_avg": "model_averaging",
    "test_data": "eval_data",
}
XGBOOST_NAMES = {"num_boost_round": "rounds", "num_round": "rounds", "test_data": "eval_data"}

_SITE_NAME = re.compile(r"\w[\w.-]{0,99}")  # it becomes part of a path
_OTHER_BRACES = re.compile(r"(?<!\$)\{(?!site\})\s*(site|rank)\s*\}", re.IGNORECASE)
_URI_FORMAT = re.compile(r"\?format=(csv|libsvm)$")  # as xgboost.DMatrix wants it


class ParamservConf(JobKeys):
    def __init__(self, written: Pairs, defaults: dict[str, Any]) -> None:
        super().__init__(ParamservSettings, PARAMSERV_NAMES, no_effect=())
        given = self.read(written)
        values = defaults | given
        if not given.keys() & {"train_data", "task"}:
            data_set = values.setdefault("data_set", "digits")
            values.setdefault("data_dir", keys.DEFAULT_FOLDERS.get(data_set))
            values.setdefault("model", keys.DEFAULT_MODELS.get(data_set, "cnn"))
        self.settings = ParamservSettings(**_with_site_paths(values))
        self.mistakes += [*_check_sites(self.settings), *self._conflicts()]
        self.notices += self._unused()

    def _conflicts(self) -> Iterator[str]:
        own = self.settings
        yield from check_model(own.task, own.model)
        if own.model_averaging and own.update_type == "ASP":
            yield "model_averaging: it needs update_type BSP or SBP; with ASP there is one model"
        if own.task:
            return
        if own.train_data and (own.data_set or own.data_dir):
            yield "train_data: give it or data_set, not both"
        elif own.train_data and own.model not in ("linear", "mlp"):
            yield f"model: {own.model[:80]} is for images; rows need linear, mlp or a task"
        elif own.data_set and (own.eval_data or own.loss != "cross_entropy"):
            yield "train_data: it is needed beside eval_data or loss"
        elif own.data_set == "digits" and own.data_dir:
            yield "data_dir: it needs a data_set other than digits, which is built in"
        elif own.data_set not in (None, "digits") and not own.data_dir:
            yield f"data_dir: it is needed for {own.data_set}"

    def _unused(self) -> Iterator[str]:
        own = self.settings
        if own.nbatches != 1 and own.frequency != "NBATCHES":
            yield "nbatches has no effect without frequency: NBATCHES"
        if own.num_backup_workers != 1 and own.update_type != "SBP":
            yield "num_backup_workers has no effect without update_type: SBP"


class XgboostConf(JobKeys):
    def __init__(self, written: Pairs, defaults: dict[str, Any]) -> None:
        super().__init__(XgboostSettings, XGBOOST_NAMES, no_effect=())
        self.settings = XgboostSettings(**_with_site_paths(defaults | self.read(written)))
        self.mistakes += [*_check_sites(self.settings), *self._conflicts()]

    def _conflicts(self) -> Iterator[str]:
        params = self.settings.params
        if not self.settings.train_data:
            yield "train_data: it is needed"
        if str(objective := params.get("objective")).startswith(("rank:", "survival:aft")):
            yield f"params.objective: {objective} needs groups or label bounds, which are not read"
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device := self.settings.asked_device or "cpu"):
            yield f"params.device: {device[:80]} is not cpu or cuda; leave it out"
        if self.settings.asked_device == "cpu" and params.get("tree_method") == "gpu_hist":
            yield "params.device: cpu conflicts with tree_method: gpu_hist; leave it out"


def _with_site_paths(values: dict[str, Any]) -> dict[str, Any]:
    files = (key for key in ("train_data", "eval_data") if key in values)
    return with_full_paths(values | {key: _URI_FORMAT.sub("", values[key]) for key in files})


def _check_sites(settings: SiteSettings) -> Iterator[str]:
    for key, path in settings.paths().items():
        if other := _OTHER_BRACES.search(path):
            yield f"{key}: write {SITE}, not {other[0]}"
    for name, host in settings.sites.items():
        if not _SITE_NAME.fullmatch(name):
            yield f"sites: {name[:80]} is not a name of letters, digits, '_', '.' and '-'"
        try:
            is_one_host = len(parse_host_list(host)) == 1
        except InputError:
            is_one_host = False
        if not is_one_host:
            yield f"sites: {name[:80]} must have one host, not {host[:80]}"
