"""The ids of a graph's outputs as JSON. Those that were loaded travel as their file's path."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cumulon.language.graph_values import decode, encode
from cumulon.language.semantics.labels import LoadedIds
from cumulon.tiles.ids import ArrowIds, IdColumn, JoinedIds, PickedIds, id_type


def encode_ids(ids: IdColumn, encode_file: Callable[[LoadedIds], Any]) -> dict[str, Any]:
    if isinstance(ids, LoadedIds):
        return {"file": [encode_file(ids), ids.axis]}
    if any(isinstance(part, LoadedIds) for part in ids.walk()):
        parts = [encode_ids(part, encode_file) for part in ids.parts]
        if isinstance(ids, PickedIds):
            return {"picked": [*parts, encode(ids.picks)]}
        return {"joined": parts}
    values, kind = ids.read(), str(ids.type)
    if "tz=" in kind or not ids.is_integer:
        values = values.cast("large_string")
    return {"listed": [ids.name, "large_string" if "tz=" in kind else kind, values.to_pylist()]}


def decode_ids(document: Any, loaded_ids: Callable[[Any, int], IdColumn]) -> IdColumn:
    """Raises ValueError, TypeError or LookupError for what `encode_ids` could not have made."""
    match document:
        case {"file": [dict(loading), int(axis)]}:
            return loaded_ids(loading, axis)
        case {"picked": [inner, picks]}:
            whole, picks = decode_ids(inner, loaded_ids), decode(picks)
            if not isinstance(picks, range):
                picks = np.asarray(picks).astype(np.int64, casting="safe").reshape(len(picks))
            ends = [*picks[:1], *picks[-1:]] if isinstance(picks, range) else picks
            if len(picks) and not 0 <= np.min(ends) <= np.max(ends) < whole.length:
                raise ValueError("it picks ids that are not there")
            return whole.picked(picks)
        case {"joined": [_, *_] as parts}:
            return JoinedIds([decode_ids(part, loaded_ids) for part in parts])
        case {"listed": [str() | None as name, str(kind), list(values)]}:
            return ArrowIds(_as_arrow(values, kind), name)
    raise ValueError(f"{str(document)[:60]} is not a list of ids")


def _as_arrow(values: list[Any], alias: str) -> Any:
    import pyarrow as pa

    if (kind := id_type(pa.type_for_alias(alias))) is None:
        raise ValueError(f"an id cannot be {alias}")
    return pa.array(values, kind if pa.types.is_integer(kind) else pa.large_string()).cast(kind)
