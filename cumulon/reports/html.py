"""Loads HTML templates. They escape all text, since users wrote some of it.

A whole page extends frame/frame.html.jinja, and takes tables and charts from parts.html.jinja.
"""

import re
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from cumulon.tiles.units import format_dollars


@cache
def html_template(package: str, name: str) -> Template:
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("cumulon.reports", "frame")])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"dollars": format_dollars, "clock": _clock, "whole_flags": _whole_flags}
    templates.filters["whole_names"] = _whole_names
    templates.globals["chart_library"] = lambda: Markup(chart_library())
    templates.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return templates.get_template(f"{name}.html.jinja")


@cache
def chart_library() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script, so that a page needs no network."""
    import vl_convert

    credit = "/* Vega, Vega-Lite and Vega-Embed: BSD 3-Clause, https://github.com/vega */"
    return f"{credit}\n{vl_convert.javascript_bundle()}"  # type: ignore[call-arg]


def _whole_flags(text: str) -> Markup:
    """A browser would end a line inside "--cloud"."""
    escaped = str(escape(text))
    return Markup(re.sub(r"(?<!\S)\S*--[a-z]\S*", r'<span class="flag">\g<0></span>', escaped))


def _whole_names(path: str) -> Markup:
    """Lets a line end after a slash. A browser would end it in the middle of a name."""
    return Markup("/<wbr>").join(path.split("/"))


def _clock(iso_time: str | None) -> str:
    return iso_time[5:19].replace("T", " ") if iso_time else ""
