"""MkDocs hooks. They add the README, the changelog and a reference made from the docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import cumulon as cm

ROOT = Path(__file__).parents[2]
COMMANDS = """# Commands

This page has the text that each command prints for `--help`.

::: mkdocs-click
    :module: cumulon.cli.main
    :command: cumulon
    :depth: 1
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    top = {name: getattr(cm, name) for name in cm.__all__}
    top = {name: value for name, value in top.items() if not inspect.ismodule(value)}
    language = {name: value for name, value in top.items() if ".language." in value.__module__}
    others = {name: value for name, value in top.items() if name not in language}
    pages = {
        "index.md": _from_root("README.md"),
        "changelog.md": _from_root("CHANGELOG.md"),
        "reference/commands.md": COMMANDS,
        "reference/planning.md": _reference("Planning and running", "cm", others),
        "reference/matrices.md": _reference("Matrices", "cm", language),
    }
    for name in ("linalg", "random", "algorithms"):
        module = getattr(cm, name)
        values = {each: getattr(module, each) for each in module.__all__}
        pages[f"reference/{name}.md"] = _reference(f"cm.{name}", f"cm.{name}", values)
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Make a page that is written for GitHub read the same on the site."""

    def unescape_pipes(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    markdown = re.sub(r"^\|.*", unescape_pipes, markdown, flags=re.M)
    return markdown.replace("](../README.md", "](index.md").replace(
        "](../CHANGELOG.md", "](changelog.md"
    )


def _from_root(name: str) -> str:
    text = (ROOT / name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _reference(title: str, prefix: str, values: dict[str, Any]) -> str:
    parts = [
        f"# {title}",
        "This page is made from the docstrings, which `help()` shows too. "
        "The examples assume `import cumulon as cm` and `import numpy as np`.",
    ]
    members = _kept_members()
    for name, value in sorted(values.items(), key=lambda item: (inspect.isclass(item[1]), item[0])):
        parts += [f"## {prefix}.{name}", *_entry(f"{prefix}.{name}", value)]
        bare = []
        for member in members.get(name) or (_methods(value) if prefix != "cm" else []):
            found = getattr(value, member, None)
            if (inspect.isroutine(found) or isinstance(found, property)) and inspect.getdoc(found):
                parts += [f"### {name}.{member}", *_entry(f"{name}.{member}", found)]
            else:
                bare.append(f"`{member}`")
        if bare:
            parts.append(f"Further members of `{name}`: {', '.join(bare)}.")
    return re.sub(r"\bdocs/(\w+\.md)", r"[\1](../\1)", "\n\n".join(parts))


def _kept_members() -> dict[str, list[str]]:
    """The public members of the main classes, which the manual lists in one place."""
    page = (ROOT / "docs" / "interface.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", page, re.M)
    return {name: re.findall(r"`(\w+)`", listed) for name, listed in rows}


def _methods(value: Any) -> list[str]:
    own = vars(value) if inspect.isclass(value) else {}
    return [name for name in own if name[0] != "_" and inspect.isfunction(own[name])]


def _entry(name: str, value: Any) -> Iterator[str]:
    docstring = griffe.Docstring(inspect.getdoc(value) or "")
    sections = docstring.parse("numpy", warnings=False)
    is_made_by_users = any(section.kind.value == "parameters" for section in sections)
    if callable(value) and (is_made_by_users or not inspect.isclass(value)):
        yield _code(name + _arguments(value), "python")
    for section in sections:
        yield from _section(section)


def _arguments(function: Any) -> str:
    """Without annotations, which name private types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(plain)))


def _section(section: griffe.DocstringSection) -> Iterator[str]:
    kind = section.kind.value
    if kind == "text":
        yield section.value
        return
    yield f"**{section.title or kind.capitalize()}**"
    if kind == "admonition":
        yield section.value.contents
    elif kind == "examples":
        for part, text in section.value:
            yield text if part.value == "text" else _code(text, "pycon")
    else:
        # Parameters that share a line of the docstring also share their text.
        names: dict[tuple[str, str], list[str]] = {}
        for item in section.value:
            meaning = str(item.annotation or ""), " ".join(item.description.split())
            names.setdefault(meaning, []).append(getattr(item, "name", ""))
        for (annotation, text), shared in names.items():
            listed = ", ".join(f"`{name}`" for name in shared if name)
            term = f"{listed} ({annotation})" if listed and annotation else listed or annotation
            yield f"{term}\n:   {text}" if text else term


def _code(text: str, language: str) -> str:
    return f"```{language}\n{text}\n```"
