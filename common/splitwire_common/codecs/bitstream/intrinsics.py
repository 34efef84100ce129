"""Two operations that numba cannot express, in LLVM's portable form."""

from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from splitwire_common.codecs.bitstream.constants import PREVIOUS_STATE, STATES, Integers

_INT32 = ir.IntType(32)


def _bit_length(_typing_context: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(arguments[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


def _advance_paths(_typing_context: Any, costs: Any, branches: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        by_state = ir.VectorType(_INT32, STATES)
        data = context.make_array(costs)(context, builder, arguments[0]).data
        pointer = builder.bitcast(data, by_state.as_pointer())
        paths = builder.load(pointer, align=4)
        steps = ir.VectorType(_INT32, 4)(None)
        for index in range(4):
            branch = builder.extract_value(arguments[1], index)
            steps = builder.insert_element(steps, builder.trunc(branch, _INT32), _INT32(index))

        def gather(vector: Any, indices: Integers) -> Any:
            return builder.shuffle_vector(vector, vector, by_state(indices.tolist()))

        by_even, by_odd = (
            builder.add(gather(paths, origins), gather(steps, 2 * (origins & 1) + parity))
            for parity, origins in enumerate(PREVIOUS_STATE.T)
        )
        odd_wins = builder.icmp_signed("<", by_odd, by_even)
        builder.store(builder.select(odd_wins, by_odd, by_even), pointer, align=4)
        return builder.bitcast(odd_wins, ir.IntType(STATES))

    return types.int64(costs, branches), generate


if TYPE_CHECKING:

    def bit_length(value: int) -> int: ...

    def advance_paths(costs: Integers, branches: tuple[int, int, int, int]) -> int:
        """One Viterbi step for all states at once, in place on their int32 costs.

        `branches` has the costs of an even and an odd level for quantiser 0, then for quantiser 1.
        Bit `state` of the result is the parity of the level on the best path into that state.
        """

else:
    bit_length = intrinsic(_bit_length)
    advance_paths = intrinsic(_advance_paths)
