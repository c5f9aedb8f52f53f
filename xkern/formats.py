"""The quantized formats, each described once. The kernels and the portable path both read these."""

import math
from dataclasses import dataclass

from xkern import validate

INTEGER, MINIFLOAT, HIFLOAT = range(3)


@dataclass(frozen=True)
class Format:
    kind: int
    bits: int
    group: int
    largest: float  # the magnitude that a group's largest is scaled to, or kept under
    dtype: str  # of `data`
    mantissa_bits: int = 0
    bias: int = 0
    has_inf: bool = False
    power_of_two: bool = False  # E8M0 scales in place of fp32 ones

    @property
    def scale_dtype(self) -> str:
        return "uint8" if self.power_of_two else "float32"

    @property
    def largest_bits(self) -> int:
        """`largest` as fp32 bits."""
        fraction, exponent = math.frexp(self.largest)
        return (exponent + 126) << 23 | int((2 * fraction - 1) * 2**23)

    @property
    def overshoot(self) -> float:
        """By what factor rounding can raise a value near its group's largest."""
        return 1 + (0.5 / self.largest if self.kind == INTEGER else 2.0 ** -(self.mantissa_bits + 1))

    @property
    def top_code(self) -> float:
        """The value that stands for the largest floats. Times its scale, it may come to 2^128."""
        return 2.0 ** math.floor(math.log2(self.largest)) if self.power_of_two else self.largest

    def data_bytes(self, groups: int) -> int:
        return groups * self.group * self.bits // 8

    def scale_bytes(self, groups: int) -> int:
        return groups * (1 if self.power_of_two else 4)

    def message_bytes(self, groups: int) -> int:
        """Data, then scales, then zeros up to a multiple of 16 so that the next message is aligned."""
        return (self.data_bytes(groups) + self.scale_bytes(groups) + 15) // 16 * 16


FORMATS = {
    "int8": Format(INTEGER, 8, 128, 127.0, "int8"),
    "e4m3": Format(MINIFLOAT, 8, 128, 448.0, "float8_e4m3fn", 3, 7),
    "e5m2": Format(MINIFLOAT, 8, 128, 57344.0, "float8_e5m2", 2, 15, has_inf=True),
    "hif8": Format(HIFLOAT, 8, 128, 15.0, "uint8", 3),
    "int4": Format(INTEGER, 4, 32, 7.0, "uint8"),
    "mxfp8_e4m3": Format(MINIFLOAT, 8, 32, 448.0, "float8_e4m3fn", 3, 7, power_of_two=True),
    "mxfp8_e5m2": Format(MINIFLOAT, 8, 32, 57344.0, "float8_e5m2", 2, 15, has_inf=True, power_of_two=True),
    "mxfp4": Format(MINIFLOAT, 4, 32, 6.0, "uint8", 1, 1, power_of_two=True),
}


def lookup(name: str) -> Format:
    validate.one_of("format", name, tuple(FORMATS))
    return FORMATS[name]
