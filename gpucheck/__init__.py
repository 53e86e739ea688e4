"""From a hostfile to a launch proven to work, or to the host, the cause and the fix.

The Python API is the names in `__all__`; docs/python.md describes them. Every module is private.
"""

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "InputError",
    "Report",
    "UnfitError",
    "benchmark",
    "preflight",
    "probe",
    "require_fit",
]

TYPE_CHECKING = False  # type checkers know the name, and importing typing takes milliseconds
if TYPE_CHECKING:
    from gpucheck.commands.public import UnfitError, benchmark, preflight, probe, require_fit
    from gpucheck.model.errors import InputError
    from gpucheck.model.findings import Finding
    from gpucheck.model.report import Report
else:

    def __getattr__(name: str) -> object:
        import importlib

        if name not in __all__:
            raise AttributeError(f"module 'gpucheck' has no attribute {name!r}")
        home = "gpucheck.model.findings" if name == "Finding" else "gpucheck.commands.public"
        return getattr(importlib.import_module(home), name)
