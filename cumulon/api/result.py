"""What a run returns."""

from collections.abc import Iterator, Mapping
from typing import Any

from cumulon.api.report_file import ReportFile, save_page
from cumulon.reports.runs.record import RunRecord
from cumulon.tiles.io.files import PathLike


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

    def __init__(
        self, outputs: Mapping[str, Any], stats: dict[str, Any], record: RunRecord
    ) -> None:
        self._outputs, self._record = outputs, record
        self.stats = stats

    def report(self, path: PathLike, *, name: str | None = None) -> None:
        """Write a web page about the run: its bill beside its forecast, and its timeline.

        Parameters
        ----------
        path : path or URL
            A name that ends in .html. The page needs no other file and no network.
        name : str, optional
            What the page's title calls the program.

        Examples
        --------
        >>> cm.run(cm.Program(Y=cm.ones(3) * 2)).report("run.html")
        """
        from cumulon.reports.runs.page import render

        ReportFile(path).write(render(self._record, self.stats, name))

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


def save_report(result: Result, path: str, name: str, has_fallback: bool = True) -> str:
    from cumulon.reports.runs.page import render

    return save_page(lambda: render(result._record, result.stats, name), path, has_fallback)
