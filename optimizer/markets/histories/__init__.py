"""Reads what is known of a spot market, in the layouts that providers and studies publish."""

from cumulon.optimizer.markets.histories.documents import from_document
from cumulon.optimizer.markets.histories.evidence import History
from cumulon.optimizer.markets.histories.saved import FORMAT, SavedModel
from cumulon.optimizer.markets.histories.series import Label, evidence_of, matching
from cumulon.optimizer.markets.histories.tables import history_table
from cumulon.optimizer.tables import UnusableFile, reading_table
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike, as_path, is_json, read_json, read_text
from cumulon.tiles.units import format_hours

MAX_HISTORY_HOURS = 24 * 366 * 30
MAX_TABLE_BYTES = 64 * 2**20


def read_market_file(path: PathLike, series: str | None = None) -> SavedModel:
    """`series` is needed if there are several: any of type, zone and product, with commas."""
    path = as_path(path, "history")
    with reading_table(path, "history"):
        if is_json(path):
            content = read_json(path, "history")
            if isinstance(content, dict) and content.get("format") == f"cumulon {FORMAT}":
                model = SavedModel.load(path)
                matching([Label(product=model.evidence.series)], series)
                return model
            evidence = from_document(content, series)
        else:
            text = read_text(path, "history", MAX_TABLE_BYTES)
            evidence = evidence_of(history_table(text), series)
        if isinstance(evidence, History) and not 1 <= evidence.end_hours <= MAX_HISTORY_HOURS:
            span = format_hours(evidence.end_hours)
            raise UnusableFile(f"covers {span}: less than an hour, or more than 30 years")
    return SavedModel.of(evidence)


def read_history(path: PathLike, series: str | None = None) -> History:
    """As `read_market_file`, but it refuses lifetimes and advisories, which have no times."""
    if (history := read_market_file(path, series).history) is None:
        raise BadValueError(f"{path} is not a history over time, so it cannot be replayed")
    return history
