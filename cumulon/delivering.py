"""The way of a program's outputs to their user: as arrays, or as files."""

from typing import Any

from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.program import Program
from cumulon.language.sources import zeros
from cumulon.plans.template import Template
from cumulon.runtime.outputs import Output, require_returnable, with_paths
from cumulon.runtime.staging import (
    Staged,
    require_free_names,
)
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import PathLike


class Delivery:
    def __init__(
        self, program: Program, template: Template, out: Staged, format: str | None
    ) -> None:
        """Refuses what could not be delivered. A vector is always returned dense."""
        self._matrices, self._remote = program.outputs, out.remote
        self.wanted = {
            name: Output(matrix.shape, matrix.node.is_sparse and matrix.ndim == 2)
            for name, matrix in program.outputs.items()
        }
        if out.folder is not None:
            self.wanted = with_paths(self.wanted, out.folder, format)
            require_free_names(out, self.wanted)
        elif format is not None:
            raise BadValueError(
                "format is for saved outputs; give a folder too, with out= or --out"
            )
        else:
            require_returnable(template, self.wanted)
        self._paths = {name: output.path for name, output in self.wanted.items() if output.path}

    @property
    def shown_paths(self) -> dict[str, str]:
        remote = self._remote
        return {n: remote.url_of(p.name) if remote else str(p) for n, p in self._paths.items()}

    def values(self, arrays: dict[str, Any], out: PathLike | None) -> dict[str, Any]:
        """In the program's order, with a lazy matrix for each file. `out` keeps any credentials."""
        values = {name: array if array.ndim else array[()] for name, array in arrays.items()}
        for name, path in self._paths.items():
            file = f"{str(out).rstrip('/')}/{path.name}" if self._remote else path
            values[name] = _reloaded(file, self._matrices[name])
        return {name: values[name] for name in self._matrices}


def _reloaded(path: PathLike, like: Matrix) -> Matrix:
    """Not every format holds a vector's shape, or every dtype."""
    if not like.size:
        return zeros(like.shape, like.dtype)
    return load(path).reshape(like.shape).astype(like.dtype)
