"""Where this gpucheck came from, so that a fix can install the same one elsewhere."""

from msgspec import Struct


class Install(Struct, frozen=True):
    build: str
    source: str  # a path or a URL; never the bare name, which on PyPI is another project's

    def requirement(self, extra: str | None) -> str:
        extras = f"[{extra}]" if extra else ""
        return f"gpucheck{extras} @ {self.source}" if "://" in self.source else self.source + extras
