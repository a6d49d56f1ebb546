"""Loads HTML templates. They escape all text, since users wrote some of it."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from cumulon.tiles.units import format_dollars


@cache
def html_template(package: str, name: str) -> Template:
    templates = Environment(
        loader=PackageLoader(package, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"dollars": format_dollars, "clock": _clock}
    return templates.get_template(f"{name}.html.jinja")


def _clock(iso_time: str | None) -> str:
    return iso_time[5:19].replace("T", " ") if iso_time else ""
