"""For immutable objects that many commands carry to the nodes."""

import pickle
from functools import lru_cache
from typing import Any, ClassVar

from cumulon.tiles.caching import cached_property

MAX_KEPT_BYTES = 2**16
MAX_KEPT_OBJECTS = 512


class PickledOnce:
    """A base for frozen dataclasses. The sender pickles one once, without what it has cached. The
    receiver gets the same object each time, and so keeps all that it has worked out about it."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([getattr(self, name) for name in self.__dataclass_fields__])

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept if len(self._pickled) <= MAX_KEPT_BYTES else _new, (type(self), self._pickled)


def _new(kind: type, pickled: bytes) -> Any:
    return kind(*pickle.loads(pickled))


@lru_cache(MAX_KEPT_OBJECTS)
def _kept(kind: type, pickled: bytes) -> Any:
    return _new(kind, pickled)
