"""Pages in a real browser, and what every one of them must do."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

LOOKS = (390, "dark"), (390, "light"), (1280, "dark"), (1280, "light")
MARKUP = "\"'></script><img src=x onerror=alert(1)><!--<b>{{7*7}}&amp;"
"""Text that changes a page which does not escape it."""
LEAST_TEXT_PIXELS = 11
_QUIET = "gpu", "quic", "background-networking", "component-update", "sync"

_SETTLE = "async () => { await new Promise(requestAnimationFrame); await window.drawCharts?.(); }"
_FAULTS = """least => {
  const faults = [], width = document.documentElement.clientWidth;
  const name = (element) => element.outerHTML.slice(0, 120);
  if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
  for (const element of document.querySelectorAll("main *:not(svg *), svg text")) {
    const box = element.getBoundingClientRect();
    if (!box.width || !element.checkVisibility()) continue;
    const svg = element.ownerSVGElement, edge = svg?.getBoundingClientRect();
    if (svg && getComputedStyle(element).opacity === "0") continue;
    if (box.right > (edge?.right ?? width) + 2 || box.left < (edge?.left ?? 0) - 2)
      faults.push(`cut off: ${name(element)} ${element.textContent.slice(0, 40)}`);
    const scale = svg ? Math.hypot(element.getScreenCTM().a, element.getScreenCTM().b) : 1;
    if (element.textContent && scale * parseFloat(getComputedStyle(element).fontSize) < least)
      faults.push(`too small: ${name(element)}`);
  }
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); )
    for (const flag of text.data.matchAll(/--[a-z][\\w-]*/g)) {
      const range = new Range();
      range.setStart(text, flag.index), range.setEnd(text, flag.index + flag[0].length);
      if (new Set([...range.getClientRects()].map((line) => line.top)).size > 1)
        faults.push(`broken across lines: ${flag[0]}`);
    }
  // The tags of MARKUP are meant to be read.
  const leak = /<\\/?(?!(script|img|b)\\b)[a-z]\\w*( \\w+=|>)|&(lt|gt|quot|#\\d+);/;
  const leaked = (document.querySelector("main").innerText + document.title).match(leak);
  if (leaked) faults.push(`markup became text: ${leaked[0]}`);
  for (const chart of document.querySelectorAll(".chart"))
    if (chart.checkVisibility() && !chart.querySelector("svg .role-mark > *"))
      faults.push(`not drawn: ${chart.id}`);
  if (document.querySelector("img[src=x], [onerror]")) faults.push("text became markup");
  return faults.slice(0, 5);
}"""
_IS_DARK = "() => getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128"
_WATCH_FOCUS = """() => {
  const controls = "a[href], button, input, select, textarea, summary, [tabindex], [onclick]";
  const all = [...document.querySelectorAll(controls)];
  window.unreached = new Set(all.filter((each) => each.checkVisibility() && !each.disabled));
  document.addEventListener("keyup", ({ target }) => {
    if (getComputedStyle(target).outlineStyle !== "none") unreached.delete(target);
  });
  return unreached.size;
}"""


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no browser is installed")
    from playwright.sync_api import sync_playwright

    flags = ["--no-first-run", "--no-proxy-server", *(f"--disable-{flag}" for flag in _QUIET)]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


class Tab:
    """One page. It may ask only its own loopback server for anything, and a file may not ask."""

    def __init__(self, context, target):
        is_file = isinstance(target, Path)
        url = target.as_uri() if is_file else target
        self.page, self.errors = context.new_page(), []
        context.set_offline(is_file)

        def is_foreign(asked):
            return asked != url if is_file else _server(asked) != _server(url)

        def on_console(message):
            if message.type in ("error", "warning"):
                self.errors.append(message.text)

        def refuse(route):
            self.errors.append(f"asked for {route.request.url}")
            route.abort()

        context.route(is_foreign, refuse)
        self.page.on("console", on_console)
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.set_default_timeout(20_000)
        self.response = self.page.goto(url)
        self.settle()

    def settle(self):
        """Waits until the charts are drawn."""
        self.page.evaluate(_SETTLE)

    def look(self, width, scheme):
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.emulate_media(color_scheme=scheme)
        self.settle()

    def check(self, name):
        """In each look, nothing is cut off, broken or too small. The keyboard reaches every
        control, and there was no error and no request. SCREENSHOTS may name a folder for
        pictures."""
        for width, scheme in LOOKS:
            self.look(width, scheme)
            if folder := os.environ.get("SCREENSHOTS"):
                picture = Path(folder, f"{name}-{width}-{scheme}.png")
                self.page.screenshot(path=picture, full_page=True)
            faults = self.page.evaluate(_FAULTS, LEAST_TEXT_PIXELS)
            assert not faults, f"at {width}, {scheme}: {faults}"
            assert self.page.evaluate(_IS_DARK) == (scheme == "dark")
        # From anywhere, the focus goes once round the page and through the browser's own bar.
        for _ in range(self.page.evaluate(_WATCH_FOCUS) + 2):
            self.page.keyboard.press("Tab")
        unreached = self.page.evaluate("[...unreached].map((each) => each.outerHTML)")
        assert not unreached, f"the keyboard does not reach {unreached}"
        assert not self.errors, self.errors

    def rows(self, table_id):
        """The text of each cell of a table, the header first."""
        cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent.trim()))"
        return self.page.locator(f"#{table_id} tr").evaluate_all(cells)


def _server(url):
    parts = urlsplit(url)
    return parts.hostname, parts.port
