"""Element types and reductions, under nccl-tests' names."""

from typing import NamedTuple


class DataType(NamedTuple):
    name: str
    width_bytes: int
    nccl_code: int  # ncclDataType_t; CuPy has no names for the fp8 ones
    mpi_name: str | None
    mantissa_bits: int | None = None  # None for integers

    @property
    def exponent_bias(self) -> int:
        assert self.mantissa_bits is not None
        exponent_bits = 8 * self.width_bytes - 1 - self.mantissa_bits
        return (1 << (exponent_bits - 1)) - 1

    @property
    def largest_exact(self) -> int:
        """The number up to which this type holds every whole number exactly."""
        if self.mantissa_bits is None:
            return (1 << (8 * self.width_bytes - 1)) - 1
        return 2 << self.mantissa_bits


DATA_TYPES = {
    dtype.name: dtype
    for dtype in (
        DataType("int8", 1, 0, "INT8_T"),
        DataType("uint8", 1, 1, "UINT8_T"),
        DataType("int32", 4, 2, "INT32_T"),
        DataType("uint32", 4, 3, "UINT32_T"),
        DataType("int64", 8, 4, "INT64_T"),
        DataType("uint64", 8, 5, "UINT64_T"),
        DataType("half", 2, 6, "FLOAT16_T", mantissa_bits=10),
        DataType("float", 4, 7, "FLOAT", mantissa_bits=23),
        DataType("double", 8, 8, "DOUBLE", mantissa_bits=52),
        DataType("bfloat16", 2, 9, None, mantissa_bits=7),
        DataType("f8e4m3", 1, 10, None, mantissa_bits=3),
        DataType("f8e5m2", 1, 11, None, mantissa_bits=2),
    )
}

OPS = ("sum", "prod", "max", "min", "avg", "mulsum")  # but for the last, as in ncclRedOp_t


def mulsum_factor(rank: int) -> int:
    """Give what `mulsum` multiplies a rank's input by before the sum, as nccl-tests does."""
    return 1 + rank % 2
