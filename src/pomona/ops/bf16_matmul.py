"""A matrix product with AVX-512's bfloat16 dot product instruction, which Numba's compiler never selects.

The instruction multiplies two pairs of bfloat16 values and adds both products to a float32 accumulator. So
an element of either operand is a pair: 32 bits that hold two terms of the sum.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numpy import ndarray

from pomona.ops.jit import BFloat16Type, compile_serial, intrinsic

LANE_COUNT = 16
TILE_HEIGHTS = {1: 9, 2: 6, 3: 6, 4: 6}  # by the vectors in a tile's row; a taller tile spills registers

INDEX, PAIR = ir.IntType(64), ir.IntType(32)
MASK, PAIRS, SUMS, ROUNDED_SUMS, ROUNDED_BITS = (
    ir.VectorType(element, LANE_COUNT)
    for element in (ir.IntType(1), PAIR, ir.FloatType(), BFloat16Type(), ir.IntType(16))
)
FACTORS = ir.VectorType(BFloat16Type(), 2 * LANE_COUNT)


@compile_serial
def multiply_pairs(
    left: ndarray, rows: ndarray, columns: ndarray, right: ndarray, out: ndarray, out_rows: ndarray
) -> None:
    """Multiply a matrix that is gathered from `left` by `right` (K, N). No offset is checked.

    Element (m, k) of that matrix is the pair at offset `rows[m] + columns[k]` of `left`. Row m of the product
    is at offset `out_rows[m]` of `out`: it is added to a float32 `out`, and stored in a bfloat16 one.
    """
    operands = left, rows, columns, right, out, out_rows
    vector_count = -(-right.shape[1] // LANE_COUNT)
    if vector_count == 1:
        _multiply_in_tiles(1, operands)
    elif vector_count == 2:
        _multiply_in_tiles(2, operands)
    elif -vector_count % 3 < -vector_count % 4:
        _multiply_in_tiles(3, operands)
    else:
        _multiply_in_tiles(4, operands)


@intrinsic(prefer_literal=True)
def _multiply_in_tiles(_typing_context: Any, vector_count: Any, operands: Any) -> tuple[Any, Callable]:
    def generate_code(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        typed_values = zip(operands, cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        arrays = [context.make_array(kind)(context, builder, value) for kind, value in typed_values]
        ProductEmitter(builder, *arrays).emit_product(vector_count.literal_value)

    return numba.void(vector_count, operands), generate_code


class ProductEmitter:
    """Emits the LLVM IR of `multiply_pairs`: loops over column panels, row tiles and terms."""

    def __init__(self, builder: ir.IRBuilder, *arrays: Any) -> None:
        self.builder = builder
        self.left, self.rows, self.columns, self.right, self.out, self.out_rows = arrays
        self.width = builder.extract_value(self.right.shape, 1)

    def emit_product(self, vector_count: int) -> None:
        """Emit the loops for tiles that are `vector_count` vectors wide."""
        builder, height, row_count = self.builder, TILE_HEIGHTS[vector_count], self.rows.nitems
        with cgutils.for_range_slice(
            builder, INDEX(0), self.width, INDEX(vector_count * LANE_COUNT)
        ) as panel:
            starts = [builder.add(panel[0], INDEX(index * LANE_COUNT)) for index in range(vector_count)]
            vectors = [
                (i, self._emit_call("get.active.lane.mask.v16i1.i64", MASK, i, self.width)) for i in starts
            ]
            with cgutils.for_range_slice(builder, INDEX(0), row_count, INDEX(height)) as tile:
                # Rows past `row_count` repeat the last one, and so store the same values again.
                last_row = builder.sub(row_count, INDEX(1))
                rows = (builder.add(tile[0], INDEX(index)) for index in range(height))
                self._emit_tile([self._emit_call("smin.i64", INDEX, row, last_row) for row in rows], vectors)

    def _emit_tile(self, rows: list[ir.Value], vectors: list[tuple[ir.Value, ir.Value]]) -> None:
        """`vectors` holds the first column and the mask of each."""
        builder, accumulates = self.builder, self.out.data.type.pointee == ir.FloatType()
        sums = [[cgutils.alloca_once_value(builder, SUMS(None)) for _ in vectors] for _ in rows]
        sources = [self._locate_row(self.left, self.rows, row) for row in rows]

        def iterate_outputs() -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
            for row, row_sums in zip(rows, sums, strict=True):
                target = self._locate_row(self.out, self.out_rows, row)
                for total, (start, mask) in zip(row_sums, vectors, strict=True):
                    yield total, builder.gep(target, [start]), mask

        for total, pointer, mask in iterate_outputs() if accumulates else ():
            builder.store(self._emit_call("masked.load.v16f32.p0", SUMS, pointer, mask, SUMS(None)), total)
        with cgutils.for_range(builder, self.columns.nitems) as term:
            self._emit_term(term.index, sources, vectors, sums)
        for total, pointer, mask in iterate_outputs():
            value, name = builder.load(total), "v16f32" if accumulates else "v16i16"
            value = (
                value if accumulates else builder.bitcast(builder.fptrunc(value, ROUNDED_SUMS), ROUNDED_BITS)
            )
            self._emit_call(f"masked.store.{name}.p0", ir.VoidType(), value, pointer, mask)

    def _emit_term(
        self, term: ir.Value, sources: list[ir.Value], vectors: list[Any], sums: list[Any]
    ) -> None:
        builder = self.builder
        column = builder.load(builder.gep(self.columns.data, [term]))
        right_row = builder.gep(self.right.data, [builder.mul(term, self.width)])
        right_vectors = [
            self._emit_call(
                "masked.load.v16i32.p0", PAIRS, builder.gep(right_row, [start]), mask, PAIRS(None)
            )
            for start, mask in vectors
        ]
        for source, row_sums in zip(sources, sums, strict=True):
            pair = builder.load(builder.bitcast(builder.gep(source, [column]), PAIR.as_pointer()), align=2)
            first_lane = builder.insert_element(PAIRS(None), pair, PAIR(0))
            left_vector = builder.shuffle_vector(first_lane, first_lane, PAIRS(None))
            for total, right_vector in zip(row_sums, right_vectors, strict=True):
                factors = builder.bitcast(right_vector, FACTORS), builder.bitcast(left_vector, FACTORS)
                builder.store(
                    self._emit_call("x86.avx512bf16.dpbf16ps.512", SUMS, builder.load(total), *factors), total
                )

    def _locate_row(self, array: Any, offsets: Any, row: ir.Value) -> ir.Value:
        return self.builder.gep(array.data, [self.builder.load(self.builder.gep(offsets.data, [row]))])

    def _emit_call(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"llvm.{name}")
        return self.builder.call(function, arguments)
