"""Without a GPU: compiles every kernel for real GPUs, and lowers the JAX calls for CUDA."""

import importlib.util
import json
import re

import pytest

from tests import compile_gluon
from tests.commands import ROOT, python
from xkern.launch.tiles import MainKernel

pytestmark = [pytest.mark.cpu, pytest.mark.slow]
ARCHS = [90, *(pytest.param(x, marks=pytest.mark.sweep) for x in (80, 89, 100, 120))]
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}  # 80 serves sm_86 too
MATRIX = {90: "wgmma", 100: "tcgen05"}
# These move a few bytes for each program, or gather rows of odd length.
NARROW = {"segment_ranges", "list_tiles", "select_blocks", "count_blocks", "spread", "collect", "pack_bias", "sum_rows"}
NARROW |= {"list_by_queries", "label_by_keys", "choose_blocks", "join_ranks", "draw", "finish"}
TUNED_TRITON = ROOT / ".cache" / "triton-3.6"
FOR_GLUON = {
    *(f"attention.hopper.{name}" for name in ("forward.forward", "backward.backward", "query_sums.finish")),
    "sum_parts.sum_stacked",
}


def without_interpreter(*arguments, **environment):
    return json.loads(python("-m", *arguments, **environment).splitlines()[-1])


def launched_kernels():
    sources = "".join(
        path.read_text()
        for folder in ("ops", "attention", "linear", "parallel")
        for path in (ROOT / "xkern" / folder).rglob("*.py")
    )
    names = {x for x in re.findall(r'(?:Launch|\._run)\(\s*"([\w.]+)"', sources) if "hopper" not in x}
    return names - FOR_GLUON | {kernel.value for kernel in MainKernel}


def check_triton(arch, calls):
    reports = without_interpreter("tests.compile_kernels", arch, calls)
    for report in reports:
        wanted = 64 if report["kernel"].endswith(".select_blocks") else report["registers_wanted"]
        assert report["registers_allowed"] == wanted, report
        assert report["shared"] <= SHARED_MEMORY[arch], report
        assert set(report["fp8_from"]) <= {"f32"}, report  # through fp16, it would round twice
    return reports


@pytest.mark.parametrize("arch", ARCHS)
def test_the_largest_tiles_fit(arch):
    assert {report["kernel"] for report in check_triton(arch, "hungriest")} >= {kernel.value for kernel in MainKernel}


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_compiles_with_wide_loads(arch):
    reports = check_triton(arch, "usual")
    assert {report["kernel"] for report in reports} == launched_kernels()
    assert any(report["registers_wanted"] for report in reports) == (arch == 90)
    for report in reports:
        name = report["kernel"].split(".")[-1]
        is_narrow = name in NARROW or report["narrow_rows"]
        assert is_narrow or report["widest_load"] >= (
            8 if name == "dequantize_sum" or ".conv." in report["kernel"] else 16
        ), report
        assert name != "spread" or report["widest_store"] == 16, report
        if report["kernel"] in {kernel.value for kernel in MainKernel}:
            assert report["matrix"] == MATRIX.get(arch, "mma"), report


def check_gluon(case, **environment):
    reports = without_interpreter("tests.compile_gluon", case, **environment)
    kernels = {report["kernel"] for report in reports}
    last = {"a cache": "forward.forward", "other ops": "topk.backward.backward"}.get(case, "backward.backward")
    assert (case == "other ops") == ("linear.hopper.gradients.gradients" in kernels)
    assert kernels >= FOR_GLUON if "ring" in case else f"attention.hopper.{last}" in kernels
    for report in reports:
        assert report["shared"] <= SHARED_MEMORY[90], report
        assert not report.get("serialized") and not report.get("deadlocks"), report
        assert not case.startswith("72") or max(report.get("columns", [72])) == 72, report
    return reports


@pytest.mark.parametrize("case", [*compile_gluon.CASES, "other ops"])
def test_the_gluon_kernels_compile_and_the_tuned_ones_keep_their_registers(case):
    assert (TUNED_TRITON / "triton").exists(), "`make test-slow` installs it"
    reports = check_gluon(case, PYTHONPATH=str(TUNED_TRITON))
    for report in reports if case in compile_gluon.TUNED else ():
        # Beside 128 queries' scores, the backward pass of the narrowest heads keeps a few addresses in memory.
        allowed = 8 if case.startswith("64") and "backward" in report["kernel"] else 0
        allowed += 24 * (case == "72" and "forward" in report["kernel"])  # in the loops of four warpgroups together
        assert report.get("spills", 0) <= allowed, report


@pytest.mark.parametrize("case", ["128", "72", "every option, 192", "other ops"])
def test_the_gluon_kernels_compile_with_the_newest_triton(case):
    check_gluon(case)


@pytest.mark.sweep  # `make test-newer-jax` does this for Hopper
@pytest.mark.parametrize("arch", [90, 120])
@pytest.mark.timeout(700)  # one process compiles every kernel, and jax-triton has no cache on disk
def test_jaxlibs_assembler_takes_what_jax_lowers(arch):
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.fail("lowering needs the jax-cuda13-plugin wheel, which `make test` installs")
    # JAX has no transposed views for the tiled addcmul to read, and XLA fuses its draws.
    torch_only = {"addcmul.tiled", "attention.dropout.draw"}
    lowered = without_interpreter("tests.lower_jax", str(arch), seconds=600)
    assert set(lowered) - FOR_GLUON == launched_kernels() - torch_only
