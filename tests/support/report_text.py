"""What a report's file says, without a browser."""

import json
from html.parser import HTMLParser


class ReportText(HTMLParser):
    """Has the page's `text`, and by their ids its `tables` and its embedded JSON `data`."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tables, self.data = "", {}, {}
        self._rows = self._hidden = None
        self._is_in_cell = False
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        if tag in ("script", "style"):
            self._hidden = dict(attributes)
        elif tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("th", "td"):
            self._rows[-1].append("")
            self._is_in_cell = True
            self.text += " "

    def handle_endtag(self, tag):
        self._hidden = None
        self._is_in_cell &= tag not in ("th", "td")

    def handle_data(self, text):
        if self._hidden is None:
            self.text += text
            if self._is_in_cell:
                self._rows[-1][-1] += text
        elif "id" in self._hidden:
            self.data[self._hidden["id"]] = json.loads(text)
