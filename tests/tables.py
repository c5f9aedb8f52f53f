"""The tables of models in the docs, which `make test-models` writes."""

import re

from benchmarks.report import table
from tests.commands import ROOT

_PAGE = ROOT / "docs" / "models.md"


def _pattern(name):
    return re.compile(rf"(?<=<!--{name}-->\n).*?(?=<!--end-->)", re.DOTALL)


def write(name, header, rows):
    _PAGE.write_text(_pattern(name).sub(lambda _: table(header, rows) + "\n", _PAGE.read_text()))


def read(name):
    return _pattern(name).search(_PAGE.read_text())[0]
