"""Answers S3's GET, HEAD and LIST from files on disk. moto is slow on large objects."""

from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from werkzeug.http import parse_range_header

_PAGE_KEYS = 1000


@dataclass
class FileRange:
    path: Path
    start: int
    stop: int

    def __len__(self):
        return self.stop - self.start


def error_answer(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def answer_from_folder(folder, method, key, query, headers):
    """The status, the headers and the body."""
    if method not in ("GET", "HEAD"):
        return error_answer(403, "AccessDenied")
    if not key:
        return 200, {}, _listing(Path(folder), dict(parse_qsl(query))).encode()
    path = Path(folder, key)
    if key.endswith("/") or not path.is_file():
        return error_answer(404, "NoSuchKey")
    stat = path.stat()
    if headers.get("If-Match", _tag(stat)).strip('"') != _tag(stat).strip('"'):
        return error_answer(412, "PreconditionFailed")
    answered = {"ETag": _tag(stat), "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
    if "Range" not in headers:
        return 200, answered, FileRange(path, 0, stat.st_size)
    ((start, stop),) = parse_range_header(headers["Range"]).ranges
    if start >= stat.st_size:
        return error_answer(416, "InvalidRange")
    start, stop, _ = slice(start, stop).indices(stat.st_size)
    answered["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
    return 206, answered, FileRange(path, start, stop)


def _tag(stat):
    return f'"{stat.st_size:x}-{stat.st_mtime_ns:x}-{stat.st_ino:x}"'


def _listing(folder, query):
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
    entries = {}
    for path in (folder / prefix.rpartition("/")[0]).rglob("*"):
        key = path.relative_to(folder).as_posix()
        if not key.startswith(prefix) or not path.is_file():
            continue
        if delimiter and delimiter in key[len(prefix) :]:
            common = key[: key.index(delimiter, len(prefix)) + 1]
            entries[common] = f"<CommonPrefixes><Prefix>{escape(common)}</Prefix></CommonPrefixes>"
        else:
            stat = path.stat()
            modified = datetime.fromtimestamp(int(stat.st_mtime), UTC).isoformat()
            entries[key] = (
                f"<Contents><Key>{escape(key)}</Key><Size>{stat.st_size}</Size>"
                f"<ETag>{_tag(stat)}</ETag><LastModified>{modified}</LastModified></Contents>"
            )
    left = [key for key in sorted(entries) if key > query.get("continuation-token", "")]
    page = left[: int(query.get("max-keys", _PAGE_KEYS))]
    facts = (
        f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(page != left).lower()}</IsTruncated>"
    )
    if page != left:
        facts += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
    return f"<ListBucketResult>{facts}{''.join(map(entries.get, page))}</ListBucketResult>"
