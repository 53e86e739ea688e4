"""Help with a name that was mistyped."""

import difflib
from collections.abc import Iterable


def nearest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word[:100], sorted(known), n=1)
    return f" (did you mean {matches[0]}?)" if matches else ""
