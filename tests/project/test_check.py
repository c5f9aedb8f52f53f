import jaxlib.version
import pytest

from tests.commands import python
from tests.machine import GPU, HOPPER
from xkern.check.cases import cases
from xkern.check.report import Outcome, judge


@pytest.mark.slow
def test_every_op_matches_on_two_real_ranks():
    output = python("-m", "xkern", "check")
    assert ("jax: the fastest attention kernel" in output) == (jaxlib.version.__version_info__ < (0, 11, 1))
    rows = [line for line in output.splitlines() if line.endswith(" ok")]
    assert len(rows) == len(cases())
    for row in rows:
        has_gluon = HOPPER and any(word in row for word in ("large", "gated_delta_rule", "linear_attention"))
        assert row.count("gluon" if has_gluon else "triton" if GPU else "portable") == 2, row


@pytest.mark.parametrize("spoil", [lambda x: x * 1.01, lambda x: x * float("nan"), lambda x: x[:1]])
def test_a_wrong_result_fails(spoil, capsys):
    right = Outcome("paper", ["none"] * len(cases()), [case.expected * 1.0 for case in cases()])
    assert judge({"torch": right, "jax": right}) == 0
    assert judge({"torch": right, "jax": right._replace(results=[spoil(right.results[0]), *right.results[1:]])}) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 1


def test_a_rank_that_fails_gives_a_failing_status():
    assert "All ops match" not in python("-m", "xkern", "check", status=1, XKERN_BACKEND="unknown")
