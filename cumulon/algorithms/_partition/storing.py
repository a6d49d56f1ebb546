"""Makes a graph's file of parts, unless an earlier call has."""

import xxhash

from cumulon.algorithms._partition.edges import Edges
from cumulon.algorithms._partition.methods import METHODS
from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.program import Program
from cumulon.language.semantics.labels import ids_to_save
from cumulon.optimizer.catalog.saved import data_folder
from cumulon.plans.ir.leaves import Input
from cumulon.runtime.durable.manifest import RunIdentity
from cumulon.tiles.errors import BadValueError, warn
from cumulon.tiles.formats.entries.repeats import RepeatedEntryError
from cumulon.tiles.formats.graph_parts.sources import PartitionedGraph
from cumulon.tiles.formats.graph_parts.writing import Contents, encoded_ids, write_parts
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.io.locations import locate
from cumulon.tiles.io.remote_folder import RemoteFolder


def stored_in_parts(G: Matrix, n_parts: int, method: str, path: PathLike | None) -> Matrix:
    ids = list(dict.fromkeys(encoded_ids(ids_to_save(labels)) for labels in G.labels))
    identity = RunIdentity(Program(G=G, rewrite=False).template, [G.node])
    facts = repr([identity.program_hash(), identity.inputs(), n_parts, method, *map(len, ids)])
    made_from = xxhash.xxh3_128_hexdigest(b"".join([facts.encode(), *ids]))
    path = data_folder() / "parts" / f"{made_from}.parts" if path is None else path
    if not (file := locate(path, None)).exists():
        (folder := RemoteFolder(file.parent)).require_writable()
        edges = Edges(G)
        part_of = METHODS[method](edges, n_parts)
        with folder.writing(file.name) as stream:
            try:
                contents = Contents(edges, G.dtype, edges.rule, part_of, ids, made_from)
                repeats = write_parts(stream, contents)
            except RepeatedEntryError as error:
                assert edges.file
                raise edges.file.explained(error) from None
            if edges.file:
                edges.file.require_unchanged()
        if repeats and edges.file and edges.file.repeats_warning:
            warn(edges.file.repeats_warning(repeats))
    stored = load(path, "parts")
    leaf = stored.node.op
    assert isinstance(leaf, Input) and isinstance(leaf.source, PartitionedGraph)
    if leaf.source.made_from != made_from:
        raise BadValueError(
            f"{user_line()}: {file} holds another graph, or this one in other parts. Delete it, or "
            "give another path"
        )
    return stored
