"""Reads the keys that the modes with sites share."""

import re
from collections.abc import Iterator
from typing import Any

from gpucheck.inputs.hostfile import parse_host_list
from gpucheck.model.errors import InputError
from gpucheck.train.config.job_config import JobConfig
from gpucheck.train.config.settings import SITE
from gpucheck.train.sites.settings import SiteSettings, SiteSettingsT

_SITE_NAME = re.compile(r"\w[\w.-]{0,99}")  # it becomes part of a path
_OTHER_BRACES = re.compile(r"(?<!\$)\{(?!site\})\s*(site|rank)\s*\}", re.IGNORECASE)
_URI_FORMAT = re.compile(r"\?format=(csv|libsvm)$")  # as xgboost.DMatrix wants it


class SiteConfig(JobConfig[SiteSettingsT]):
    def make_settings(self, values: dict[str, Any]) -> SiteSettingsT:
        keys = values.keys() & SiteSettings.path_keys
        return super().make_settings(values | {k: _URI_FORMAT.sub("", values[k]) for k in keys})

    def conflicts(self, settings: SiteSettingsT) -> Iterator[str]:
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
