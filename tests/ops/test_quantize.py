import ml_dtypes
import numpy as np
import pytest

from tests import format_oracle as oracle
from tests.format_oracle import FORMATS
from tests.fronts import FLOATS, JAX, TORCH
from tests.oracles import assert_same_bits, normal
from xkern.framework import Target


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


def check_encoding(front, backend, x, name, **options):
    for ours, theirs in zip(
        front("quantize", x, name, backend=backend, **options), oracle.encode(x, name, **options), strict=True
    ):
        assert_same_bits(ours, theirs)


def finite_bf16():
    values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    return values[np.isfinite(values.astype(np.float32))]


def test_every_bf16_value_among_its_neighbours(front, backend, name):
    check_encoding(front, backend, finite_bf16().reshape(-1, 128), name)
    if name.startswith("mx"):
        check_encoding(front, backend, finite_bf16().reshape(-1, 128), name, scale_rounding="floor")


def test_every_bf16_value_at_scale_one(front, backend, name):
    size, largest, _ = FORMATS[name]
    values = finite_bf16()
    values = values[np.abs(values.astype(np.float32)) <= largest]
    groups = np.resize(values, (-(-len(values) // (size - 1)), size - 1))
    check_encoding(front, backend, np.pad(groups, [(0, 0), (1, 0)], constant_values=largest), name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_values(front, backend, rng, name, dtype):
    x = normal(rng, (3, 23, 256)) * np.exp(rng.uniform(-9, 9, (3, 23, 1)) * (1 if dtype == "float16" else 9))
    check_encoding(front, backend, x.astype(dtype), name)


def test_every_code_decodes(front, backend, name):
    data = np.tile(np.arange(256, dtype=np.uint8), (6, 1)).view(oracle.stored_dtype(name))
    groups = 256 * (2 if name.endswith(("int4", "fp4")) else 1) // FORMATS[name][0]
    levels = (
        np.array([0, 1, 127, 140, 254, 255], np.uint8)
        if name.startswith("mx")
        else np.float32([0, 1, 0.3, 1e-20, 1e38, np.nan])
    )
    scales = levels[:, None].repeat(groups, 1)
    ours, theirs = front("dequantize", data, scales, name, backend=backend), oracle.decode(data, scales, name)
    if front is JAX and backend == "portable":
        # XLA may flush subnormal results to zero.
        ours, theirs = (np.where(np.abs(x) < 2.0**-126, 0, x) for x in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs)
    narrow = front("dequantize", data[2:4], scales[2:4], name, dtype=front.dtype("bfloat16"), backend=backend)
    np.testing.assert_array_equal(narrow.astype(np.float32), theirs[2:4].astype("bfloat16").astype(np.float32))


def test_zero_and_overflowed_groups(front, backend, name):
    x = np.ones((4, FORMATS[name][0]), np.float32) * FORMATS[name][1]
    x[0], x[1, 5], x[2, -1] = 0, -np.inf, np.nan
    data, scales = front("quantize", x, name, backend=backend)
    assert not data[:3].view(np.uint8).any()
    decoded = front("dequantize", data, scales, name, backend=backend)
    assert not decoded[0].any() and np.isnan(decoded[1:3]).all() and (decoded[3] == x[3]).all()


@pytest.mark.parametrize(
    ("first", "scale_rounding", "scale", "codes"),
    [(500, "floor", 127, "7e38"), (500, "ceil", 128, "7830"), (1.9, "floor", 119, "7e78"), (1.9, "ceil", 120, "7770")],
)
def test_mx_scale_rules(front, backend, first, scale_rounding, scale, codes):
    x = np.pad(np.float32([first, 1]), (0, 30))
    data, scales = front("quantize", x, "mxfp8_e4m3", scale_rounding=scale_rounding, backend=backend)
    assert (scales.item(), data[:2].tobytes().hex()) == (scale, codes)


def test_known_codes(front, backend):
    data = np.resize(np.frombuffer(bytes.fromhex("0008182f6e016f80"), np.uint8), 128)
    decoded = front("dequantize", data, np.float32([1]), "hif8", backend=backend)
    np.testing.assert_array_equal(decoded[:8], [0, 1, 0.5, 15, 32768, 2.0**-22, np.inf, np.nan])
    ones = np.full(32, 0x38, np.uint8).view(ml_dtypes.float8_e4m3fn)
    assert np.isnan(front("dequantize", ones, np.uint8([255]), "mxfp8_e4m3", backend=backend)).all()


@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_empty(front, backend, name, shape):
    data, scales = front("quantize", np.zeros(shape, np.float16), name, backend=backend)
    assert front("dequantize", data, scales, name, backend=backend).shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "mxfp8_e4m3", "mxfp8_e5m2"])
def test_integer_arithmetic_gives_the_native_bytes(monkeypatch, name):
    monkeypatch.setattr("torch_api._runtime.framework.device_target", lambda _: Target(True, 80))
    test_every_bf16_value_at_scale_one(TORCH, "triton", name)
    test_every_code_decodes(TORCH, "triton", name)
