"""Quantized keys and values."""

from dataclasses import dataclass

from foveal._frameworks import Array


@dataclass(frozen=True, eq=False)
class Quantized:
    """Keys or values in a quantized format. It holds the arrays it is given, and copies nothing.

    Attributes:
        data: uint8 [..., bytes of a row]. For "fp8" it may also be float8_e4m3fn.
        format: "fp8", "q8_0" or "q4_0".
        scales: For "fp8", f32 factors that broadcast to `data`, except that their last axis counts
            equal blocks of channels. None means 1.
    """

    data: Array
    format: str
    scales: Array | None = None
