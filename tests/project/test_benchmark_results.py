"""Renewing some rows of the stored results loses none of the others."""

import pytest

from benchmarks import counters, report, results, runner
from benchmarks.__main__ import measure

STORED = results.load(results.STORED)
MACHINE = {key: STORED[key] for key in ("gpu", "versions")}
RENEWED = STORED["rows"][2] | {"work": 1}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "machine", lambda: MACHINE)
    monkeypatch.setattr(runner, "run", lambda *_: iter([{"rows": [RENEWED]}]))
    monkeypatch.setattr(counters, "read", lambda: {"a kernel": {"ms": 1}})
    results.save(STORED, tmp_path / "results.json")
    return tmp_path / "results.json"


def test_chosen_rows_replace_their_namesakes(path):
    measure(["merge"], path)
    assert results.load(path) == STORED | {"rows": [*STORED["rows"][:2], RENEWED, *STORED["rows"][3:]]}


def test_a_whole_run_drops_the_rows_that_are_gone(path, monkeypatch):
    monkeypatch.setattr("benchmarks.__main__._peaks_and_errors", dict)
    measure([], path)
    assert results.load(path)["rows"] == [RENEWED]


def test_counters_alone_keep_every_row(path):
    measure(["counters"], path)
    assert results.load(path) == STORED | {"counters": {"a kernel": {"ms": 1}}}


def test_rows_of_two_machines_do_not_mix(path, monkeypatch):
    monkeypatch.setattr(results, "machine", lambda: MACHINE | {"gpu": "another"})
    with pytest.raises(SystemExit, match="another GPU"):
        measure(["merge"], path)
    assert results.load(path) == STORED


def test_a_table_without_rows_says_so():
    parts = report.generated(MACHINE | {"rows": STORED["rows"][:3]})
    assert report.UNMEASURED in report.filled("<!-- ring model -->\nstale\n<!-- end -->", parts)
    assert RENEWED["name"] in parts[RENEWED["section"]]


def test_a_row_may_have_a_ceiling_and_no_peer():
    row = RENEWED | {"median_q1_q3_ms": {report.OURS[0]: [4.0]}, "ceiling_ms": 2.0, "target": ["matmul", 0.7]}
    row |= {"section": "alone", "name": "alone"}
    assert "| 0.7 of matmul | **0.50** |" in report.generated(MACHINE | {"rows": [*STORED["rows"][:2], row]})["alone"]
