"""Keeps what has been worked out about an object that threads share.

Python 3.11 makes an object's `__dict__` at its first use, and may collect garbage while it
allocates that. A finalizer then lets another thread in, which makes a second `__dict__` over the
same memory, and the process crashes. Later versions collect only between instructions.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any


def attributes_of(instance: object) -> dict[str, Any]:
    """As `vars`. A new `__dict__` reuses the dictionary just freed, so no collection starts."""
    {}  # noqa: B018
    return instance.__dict__


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is not None:
                attributes_of(instance)
            return super().__get__(instance, owner)
