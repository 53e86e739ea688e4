"""An exception as the one line that a finding shows."""


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]
