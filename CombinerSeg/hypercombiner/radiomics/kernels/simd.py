"""SIMD arithmetic on all 13 directions at once, as a numba extension type.

A row of an (n, LANE_COUNT) array loads as one `Lanes` value, with one lane per direction and zeros in the
unused lanes. An element of a 1D array loads as a single lane, so the same code serves the families that have
no directions. Lanes support +, -, * and /, with each other and with scalars. A result is single precision
only if all its `Lanes` operands are. numba's own vectoriser leaves loops this short as scalar code.

The public functions are stubs that only compiled code can call. `_register_function` implements them.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from hypercombiner.data.volume import Array

DIRECTION_COUNT, LANE_COUNT = 13, 16
type Lanes = Any


def load_double(array: Array, row: int) -> Lanes:
    """Load a row of floats or signed integers in double precision."""


def load_single(array: Array, row: int) -> Lanes:
    """Load a row in single precision, which is twice as fast and is exact for counts."""


def store_row(array: Array, row: int, value: Lanes) -> Lanes:
    """Store `value` in a row of floats, and return the stored row."""


def add_to_row(array: Array, row: int, value: Lanes) -> Lanes:
    """Add `value` to a row of floats, and return the updated row."""


def zeros_like(value: Lanes) -> Lanes:
    """Return zeros with the lane count and the precision of `value`."""


def look_up(table: Array, index: Lanes) -> Lanes:
    """Return `table[index]` in each direction's lane."""


def sum_lanes(value: Lanes) -> Any:
    """Return the sum of the lanes as a scalar."""


def where_greater(value: Lanes, limit: Lanes, then: Lanes, otherwise: Lanes) -> Lanes:
    """Return `then if value > limit else otherwise` in each lane."""


def sqrt_lanes(value: Lanes) -> Lanes:
    """Return the square root of each lane."""


def exp_lanes(value: Lanes) -> Lanes:
    """Return the exponential of each lane."""


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int, element: Any) -> None:
        self.width, self.element = width, element
        super().__init__(f"Lanes({width} x {element})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        element_type = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element_type, lanes.width))


class _Call:
    """One call of a SIMD function, while numba lowers it to LLVM instructions."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: list[Any]) -> None:
        self.context, self.builder, self.types, self.values = context, builder, signature.args, values
        self.lanes, self.llvm_type = signature.return_type, context.get_value_type(signature.return_type)

    def get_vector(self, index: int) -> Any:
        """Return argument `index` as a vector of the result type. A scalar is broadcast to all lanes."""
        value_type, value = self.types[index], self.values[index]
        if isinstance(value_type, _LanesType):
            return self.convert_vector(value, value_type.element)
        scalar = self.context.cast(self.builder, value, value_type, self.lanes.element)
        return self.build_vector([scalar] * self.lanes.width)

    def convert_vector(self, vector: Any, element_type: Any) -> Any:
        if element_type == self.lanes.element:
            return vector
        instruction = {types.float32: "fpext", types.float64: "fptrunc"}.get(element_type, "sitofp")
        return getattr(self.builder, instruction)(vector, self.llvm_type)

    def build_vector(self, elements: list[Any]) -> Any:
        vector = self.llvm_type(None)
        for lane, element in enumerate(elements):
            vector = self.builder.insert_element(vector, element, cgutils.int32_t(lane))
        return vector

    def call_llvm(self, name: str, arguments: list[Any], **options: Any) -> Any:
        """Call the LLVM intrinsic `name`, overloaded for the vector type of the first argument."""
        name = f"llvm.{name}.v{self.types[0].width}f{self.types[0].element.bitwidth}"
        function_type = ir.FunctionType(self.llvm_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments, **options)

    def get_element_pointer(self, index: Any, index_type: Any) -> Any:
        """Return a pointer to the first element of row `index` of the call's first argument."""
        context, builder, array = self.context, self.builder, self.types[0]
        row = context.cast(builder, index, index_type, types.intp)
        data = context.make_array(array)(context, builder, self.values[0])
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, row, builder.extract_value(data.shape, 0))
        return builder.gep(data.data, [builder.mul(row, row.type(_get_row_type(array).width))], inbounds=True)

    def get_row_pointer(self) -> Any:
        row = ir.VectorType(self.context.get_value_type(self.types[0].dtype), self.lanes.width)
        return self.builder.bitcast(self.get_element_pointer(self.values[1], self.types[1]), row.as_pointer())


def _emit_load(call: _Call) -> Any:
    return call.convert_vector(call.builder.load(call.get_row_pointer(), align=1), call.types[0].dtype)


def _emit_store(call: _Call, *, add: bool = False) -> Any:
    value = call.get_vector(2)
    if add:
        value = call.builder.fadd(_emit_load(call), value, flags=["contract"])
    call.builder.store(value, call.get_row_pointer(), align=1)
    return value


def _emit_look_up(call: _Call) -> Any:
    builder, width = call.builder, call.lanes.width
    vector = builder.fptosi(call.values[1], ir.VectorType(cgutils.int32_t, width))
    indices = [builder.extract_element(vector, cgutils.int32_t(lane)) for lane in range(width)]
    pointers = (call.get_element_pointer(index, types.uint32) for index in indices[:DIRECTION_COUNT])
    return call.build_vector([builder.load(pointer) for pointer in pointers])


def _emit_sum(call: _Call) -> Any:
    return call.call_llvm("vector.reduce.fadd", [call.llvm_type(-0.0), *call.values], fastmath=["reassoc"])


def _emit_where_greater(call: _Call) -> Any:
    value, limit, then, otherwise = map(call.get_vector, range(4))
    return call.builder.select(call.builder.fcmp_ordered(">", value, limit), then, otherwise)


def _emit_arithmetic(instruction: str, call: _Call) -> Any:
    return getattr(call.builder, instruction)(call.get_vector(0), call.get_vector(1), flags=["contract"])


def _get_row_type(array: Any, element: Any = None) -> _LanesType:
    return _LanesType(LANE_COUNT if array.ndim == 2 else 1, element or array.dtype)


def _promote_types(*operand_types: Any) -> _LanesType | None:
    """Return the most precise of the operands' `Lanes` types, or None if all operands are scalars."""
    vector_types = [operand for operand in operand_types if isinstance(operand, _LanesType)]
    return max(vector_types, key=lambda operand: operand.element.bitwidth, default=None)


def _register_function(
    function: Any, infer_type: Callable[..., Any], emit: Callable[[_Call], Any], *signatures: Any
) -> None:
    """Implement `function` in numba: `infer_type` gives its return type, and `emit` its instructions."""
    type_callable(function)(lambda context: infer_type)
    for signature in signatures or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *signature)(lambda *call: emit(_Call(*call)))


_register_function(load_double, lambda array, row: _get_row_type(array, types.float64), _emit_load)
_register_function(load_single, lambda array, row: _get_row_type(array, types.float32), _emit_load)
_register_function(store_row, lambda array, row, _: _get_row_type(array), _emit_store)
_register_function(add_to_row, lambda array, row, _: _get_row_type(array), partial(_emit_store, add=True))
_register_function(zeros_like, lambda value: value, lambda call: call.llvm_type(None))
_register_function(look_up, lambda table, index: _LanesType(index.width, table.dtype), _emit_look_up)
_register_function(sum_lanes, lambda value: value.element, _emit_sum)
_register_function(where_greater, lambda a, b, c, d: _promote_types(a, b, c, d), _emit_where_greater)
_register_function(sqrt_lanes, lambda value: value, lambda call: call.call_llvm("sqrt", [*call.values]))
_register_function(exp_lanes, lambda value: value, lambda call: call.call_llvm("exp", [*call.values]))
_OPERAND_TYPES = (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in getattr(operator, _name), getattr(operator, f"i{_name}"):
        _emit = partial(_emit_arithmetic, _instruction)
        _register_function(_operator, lambda left, right: _promote_types(left, right), _emit, *_OPERAND_TYPES)
