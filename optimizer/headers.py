"""The headers of price tables, as they are compared."""

import re


def squeezed(name: str) -> str:
    """In lower case, without spaces and punctuation. Other currencies' signs stay, so that they
    never pass for dollars."""
    return re.sub(r"[\x00-/:-@\[-`{-\x7f\s]", "", name.lower())
