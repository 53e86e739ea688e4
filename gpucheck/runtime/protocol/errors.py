"""Turns an exception into one line for a finding."""


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]
