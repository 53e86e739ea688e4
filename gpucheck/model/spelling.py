"""Suggests the name that a mistyped one was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(word: str, known: Iterable[str]) -> str:
    names = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:100].lower(), sorted(names), n=1)
    return f" (did you mean {names[matches[0]]}?)" if matches else ""
