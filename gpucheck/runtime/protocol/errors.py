"""An exception, as a finding shows it."""


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]
