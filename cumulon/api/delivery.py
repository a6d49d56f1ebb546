"""Hands a program's outputs to the user, as arrays or as files."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cumulon.api.saved_labels import output_labels, reloaded
from cumulon.language.id_matrix import looked_up
from cumulon.language.program import Program
from cumulon.runtime.options import SaveOptions
from cumulon.runtime.outputs import Output, Outputs, require_returnable
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.versions import stamp_of
from cumulon.tiles.formats.writing import OUTPUT_FORMATS
from cumulon.tiles.io.locations import Location, is_url, locate
from cumulon.tiles.outputs.output_folder import OutputFolder, output_folder
from cumulon.tiles.outputs.replaceable import changes_input, refusal, require_our_twin, twin_of


class Delivery:
    def __init__(self, program: Program, save: SaveOptions) -> None:
        """Refuses outputs that could not be returned or saved."""
        out, format, overwrite = save.out, save.format, save.overwrite
        self._matrices, self._observer = program.outputs, save.observer
        self.wanted = {name: Output.of(m.node, m.shape) for name, m in program.outputs.items()}
        self._value_ids = program.value_ids
        self._files: dict[str, str] = {}
        self.folder: OutputFolder | None = None
        if out is None:
            if format is not None:
                raise BadValueError(
                    "format is for saved outputs; give a folder too, with out= or --out"
                )
            require_returnable(program.template, self.wanted)
            return
        self._files = file_names(self.wanted, format)
        for name, file in self._files.items():
            labels = output_labels(file, self._matrices[name], self._value_ids.get(name))
            shape, is_sparse, *_ = self.wanted[name]
            self.wanted[name] = Output(shape, is_sparse and not labels.values, file, labels)
        self.folder = output_folder(out, list(self._files.values()), overwrite)
        for place in () if overwrite else self.folder.places():
            for loaded in program.loaded_paths:
                if changes_input(place, loaded):
                    raise refusal(place, f"that would change the program's own input {loaded}")
        self.folder.check()
        for file in () if overwrite else self._files.values():
            if (twin := twin_of(file)) and twin.endswith(".npz"):
                require_our_twin(self.folder.shown(file), self.folder.loadable(twin))

    @property
    def shown_paths(self) -> dict[str, str]:
        return {name: self.folder.shown(file) for name, file in self._files.items() if self.folder}

    def finish(self, outputs: Outputs) -> Mapping[str, Any]:
        """Return the arrays, or commit the files and return lazy matrices over them."""
        arrays = outputs.finish()
        if (folder := self.folder) is None:
            ids = {name: looked_up(each, arrays[name]) for name, each in self._value_ids.items()}
            return {name: ids.get(name, arrays[name]) for name in self._matrices}
        approve = self._observer.before_commit if self._observer else lambda _: None
        # Look at them during the commit: afterwards another run may replace the files.
        with folder.committed(approve):
            if self._observer:
                self._observer.after_commit()
            paths = {name: folder.loadable(file) for name, file in self._files.items()}

            def reload(name: str) -> Any:
                return reloaded(paths[name], self._matrices[name], sinks[name])

            sinks = outputs.sinks
            if any(map(is_url, paths.values())):
                return _RemoteMatrices(paths, reload)
            return {name: reload(name) for name in paths}


class _RemoteMatrices(Mapping[str, Any]):
    """Each is loaded when it is first asked for, since loading may download much of a file."""

    def __init__(self, urls: dict[str, str], reload: Callable[[str], Any]) -> None:
        self._urls, self._reload = urls, reload
        self._stamps = {name: stamp_of(_located(url)) for name, url in urls.items()}
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            url = self._urls[name]
            try:
                matrix = self._reload(name)
            finally:
                # Another run's output may even have another shape.
                if stamp_of(location := _located(url)) != self._stamps[name]:
                    raise BadValueError(f"{location} has changed since this run saved it")
            self._loaded[name] = matrix
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._urls)

    def __len__(self) -> int:
        return len(self._urls)


def _located(url: str) -> Location:
    return locate(url, None).matches()[0]


def file_names(wanted: dict[str, Output], format: str | None) -> dict[str, str]:
    if len({name.casefold() for name in wanted}) < len(wanted):
        raise BadValueError("output names that differ only in case cannot be saved side by side")
    if format is not None and (format := str(format).lower().lstrip(".")) not in OUTPUT_FORMATS:
        raise BadValueError(f"unknown output format {format!r}; use {', '.join(OUTPUT_FORMATS)}")
    return {
        name: f"{name}.{format or ('npz' if output.sparse else 'npy')}"
        for name, output in wanted.items()
    }
