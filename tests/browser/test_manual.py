"""The manual as a site, opened from a disk with no network."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def test_a_search_leads_to_the_reference(browser, tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    faults, asked = [], set()
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda request: asked.add(request.url.partition("?")[0]))
        page.goto((tmp_path / "index.html").as_uri())
        page.get_by_placeholder("Search").press_sequentially("cho_solve")
        page.get_by_role("heading", name="cm.linalg.cho_solve").first.click()
        page.wait_for_url("**/reference/linalg.html*#cmlinalgcho_solve")
        assert "cm.linalg.cho_solve(c_and_lower, b" in page.inner_text("article")

        page.set_viewport_size({"width": 390, "height": 800})
        for path in sorted(set(tmp_path.rglob("*.html")) - {tmp_path / "404.html"}):
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path.name
    assert not faults
    assert asked <= {path.as_uri() for path in tmp_path.rglob("*")}
