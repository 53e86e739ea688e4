"""A job's paths as one rank must read them."""

import os
from typing import TypeVar

from msgspec.structs import replace

from gpucheck.train.config.settings import CommonSettings
from gpucheck.train.sites.settings import SITE

S = TypeVar("S", bound=CommonSettings)


def with_local_paths(settings: S, site: str = SITE) -> S:
    """Fills in the site's name, and the variables that only this host's setup_commands define."""
    paths = settings.paths().items()
    return replace(settings, **{k: os.path.expandvars(v).replace(SITE, site) for k, v in paths})
