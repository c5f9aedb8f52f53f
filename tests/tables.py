"""The tables of models in the docs, which `make test-models` writes."""

import re

from benchmarks.report import table
from tests.commands import ROOT

_TABLE = re.compile(r"(?<=<!--models-->\n).*?(?=<!--end-->)", re.DOTALL)


def write(page, header, rows):
    path = ROOT / "docs" / f"{page}.md"
    path.write_text(_TABLE.sub(lambda _: table(header, rows) + "\n", path.read_text()))


def read(page):
    return _TABLE.search((ROOT / "docs" / f"{page}.md").read_text())[0]
