"""The versions of cumulon and its libraries in a process, and a copy of cumulon to send to nodes.

Nodes unpickle the driver's commands and must compute the same bits, so their versions must match.
"""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata, resources
from importlib.resources.abc import Traversable
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import xxhash
from packaging.requirements import Requirement
from packaging.version import Version

Software = dict[str, str | None]

_SAME_VERSION = ("dask", "distributed", "numpy", "scipy")
_WIRE_PACKAGES = ("distributed", "cloudpickle", "msgpack", "tornado")
"""Dask's dependencies that define its wire protocol."""
_ANY_VERSION = ("fsspec", "numba", "pyarrow")


def package_files(
    folder: Traversable | None = None, prefix: str = "cumulon"
) -> Iterator[tuple[str, bytes]]:
    """The contents of cumulon's files, by their path in a wheel."""
    for entry in sorted((folder or resources.files("cumulon")).iterdir(), key=lambda e: e.name):
        if entry.is_dir():
            yield from package_files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith((".py", ".pyi", ".jinja", ".json", ".css", ".js")):
            yield f"{prefix}/{entry.name}", entry.read_bytes()


@cache
def describe() -> Software:
    """This process's versions, as plain values that any release can read."""
    checksum = xxhash.xxh3_64()
    for name, content in package_files():
        checksum.update(name.encode() + content.replace(b"\r\n", b"\n"))
    return {
        "Python": "{}.{}".format(*sys.version_info),
        # Checkouts of different commits share a version.
        "cumulon": f"{_version('cumulon')} (code {checksum.hexdigest()[:8]})",
        **{name: _version(name) for name in _SAME_VERSION},
        **{name: _version(name) and "installed" for name in _ANY_VERSION},
    }


def differences(drivers: Software, found: Software | BaseException) -> str:
    """How another process's answer to `describe` differs from the driver's; empty if not."""
    if isinstance(found, ModuleNotFoundError):
        return f"cannot import cumulon ({found})"
    if isinstance(found, BaseException):
        return f"cannot say which cumulon it has ({found!r})"
    return " and ".join(
        f"has {name} {found[name]} where the driver has {version}"
        if found.get(name)
        else f"lacks {name}"
        for name, version in drivers.items()
        if found.get(name) != version
    )


def write_archive(path: Path) -> None:
    """A zip file that Python can import this cumulon from."""
    version = metadata.version("cumulon")
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in package_files():
            archive.writestr(name, content)
        facts = f"Metadata-Version: 2.1\nName: cumulon\nVersion: {version}\n"
        archive.writestr(f"cumulon-{version}.dist-info/METADATA", facts)


def pinned_requirements() -> list[str]:
    """What cumulon[aws] needs, at this process's versions."""
    needs = [Requirement(line) for line in metadata.requires("cumulon") or ()]
    needs = [need for need in needs if not need.marker or need.marker.evaluate({"extra": "aws"})]
    pins = []
    for need in (*needs, *map(Requirement, _WIRE_PACKAGES)):
        extras = f"[{','.join(need.extras)}]" if need.extras else ""
        version = _version(need.name)
        pins.append(need.name + extras + (f"=={Version(version).public}" if version else ""))
    return pins


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
