"""The frame that all pages share, and the check that all of them must pass."""

import pytest

from cumulon.reports.html import html_template
from tests.support.browser import MARKUP
from tests.support.marks import slow

pytestmark = pytest.mark.browser

PAGE = """{% extends "frame.html.jinja" %}{% import "parts.html.jinja" as parts %}
{% block body %}<a href="#bars">Bars</a>{{ parts.table(rows, "rows", stacked=true) }}
{% if has_charts %}{{ parts.chart(spec, "bars", rows[1][0]) }}{% endif %}{{ fault | safe }}
{% endblock %}"""
SPEC = {
    "height": 60,
    "data": {"values": [{"name": MARKUP}, {"name": "var(--blue)"}]},
    "mark": {"type": "text", "color": "var(--blue)", "tooltip": True, "limit": 300},
    "encoding": {"y": {"field": "name", "axis": None}, "text": {"field": "name"}},
}


def write_page(folder, fault=""):
    template = html_template("cumulon.reports", "frame").environment.from_string(PAGE)
    rows = [["Name", MARKUP[:9]], [MARKUP, "1"]]
    page = template.render(rows=rows, spec=SPEC, fault=fault, has_charts=not fault)
    (folder / "page.html").write_text(page, encoding="utf-8")
    return folder / "page.html"


@pytest.mark.slow
def test_text_stays_text_in_tables_charts_and_tooltips(visit, tmp_path):
    tab = visit(write_page(tmp_path))
    tab.check("frame")
    assert tab.rows("rows")[1] == [MARKUP, "1"]
    marked_up, colour = tab.page.locator("#bars text").all()
    assert (colour.text_content(), colour.get_attribute("fill")) == ("var(--blue)", "#1f66b5")
    marked_up.hover()
    assert MARKUP in tab.page.locator("#vg-tooltip-element").text_content()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ('<p style="width: 560px">wide</p>', "scrolls sideways"),
        slow('<p style="font-size: 5px">small</p>', "too small"),
        ('<p>&lt;span class="flag"&gt;</p>', "markup became text"),
        slow("<p>the plan&amp;#39;s cost</p>", "markup became text"),
        slow('<p onclick="">mouse only</p>', "keyboard does not reach"),
        slow("<script>missing()</script>", "missing is not defined"),
        slow('<img src="missing.png">', "asked for|ERR_"),
    ],
)
def test_the_check_finds_a_fault(fault, complaint, visit, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        visit(write_page(tmp_path, fault)).check("fault")
