"""What a run returns."""

from collections.abc import Iterator, Mapping
from typing import Any


class Result(Mapping[str, Any]):
    """The outputs of `run`, by name.

    Attributes
    ----------
    stats : dict
        What the run did: its time, losses, traffic and warnings.

    Examples
    --------
    >>> result = cm.run(cm.Program(Y=cm.ones(3) * 2))
    >>> result["Y"], result.stats["hits"]
    (array([2., 2., 2.]), 0)
    """

    def __init__(self, outputs: Mapping[str, Any], stats: dict[str, Any]) -> None:
        self._outputs = outputs
        self.stats = stats

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"cumulon.Result(outputs={list(self)}, seconds={self.stats['seconds']:.3g})"

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import result_html

        return result_html(dict(self), self.stats)
