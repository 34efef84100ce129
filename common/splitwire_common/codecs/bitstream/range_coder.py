"""An adaptive binary range coder.

Each `code_` function serves both directions: it writes the value that it is given, or ignores that and reads
one, and returns the value either way. So the syntax exists once, and the two ends cannot disagree about it.
"""

from typing import NamedTuple

import numpy as np

from splitwire_common.codecs.bitstream.constants import MAX_EXPERIENCE, MIN_PROBABILITY, Integers
from splitwire_common.codecs.bitstream.jit import inline, routine, unsigned

# The registers. LOW is the interval's start when encoding, and the code's distance from it when decoding.
LOW, RANGE, POSITION, DECODING = range(4)

_WINDOW_BYTES = 6
_FULL_RANGE = 1 << 48
_MIN_RANGE = 1 << 32
_RATES = 65536 // (np.arange(MAX_EXPERIENCE + 1, dtype=np.int32) + 2)

ONE_BIT = 256


def _bit_costs() -> Integers:
    """-log2(p) in 256ths of a bit, for p in 1024ths. Whole powers give the same result on any machine."""
    return np.array([11 * ONE_BIT - ((2 * p + 1) ** 256).bit_length() + 1 for p in range(1024)], np.int32)


_COSTS = _bit_costs()
NO_TALLY = np.zeros((0, 2), np.int64)


class RangeCoder(NamedTuple):
    registers: Integers
    data: Integers
    # Counts each probability's zeros and ones while tables are fitted. Otherwise empty.
    tally: Integers


def start_encoding(capacity_bytes: int, tally: Integers = NO_TALLY) -> RangeCoder:
    return RangeCoder(
        np.array([0, _FULL_RANGE, 0, False], np.int64), np.empty(capacity_bytes, np.uint8), tally
    )


def finish_encoding(coder: RangeCoder) -> bytes:
    """The shortest bytes that, with zeros after them, lie in the final interval."""
    low, size, position, _ = coder.registers.tolist()
    for spare_bits in (48, 40, 32):
        code = -(-low >> spare_bits) << spare_bits
        if code < low + size:
            break
    whole: int = (int.from_bytes(coder.data[:position].tobytes(), "big") << 48) + code
    return whole.to_bytes(position + _WINDOW_BYTES, "big").rstrip(b"\0")


def start_decoding(body: bytes) -> RangeCoder:
    code = int.from_bytes(body[:_WINDOW_BYTES].ljust(_WINDOW_BYTES, b"\0"), "big")
    registers = np.array([code, _FULL_RANGE, _WINDOW_BYTES, True], np.int64)
    return RangeCoder(registers, np.frombuffer(body, np.uint8).copy(), NO_TALLY)


def unread_bytes(coder: RangeCoder) -> int:
    return max(len(coder.data) - int(coder.registers[POSITION]), 0)


@routine
def _shift(registers: Integers, data: Integers) -> None:
    low, position = registers[LOW], registers[POSITION]
    if registers[DECODING]:
        for index in range(position, position + 2):
            low = low << 8 | (data[index] if index < len(data) else 0)
    else:
        carry, index = low >> 48, position - 1
        while carry:
            carry += data[index]
            data[index] = carry & 255
            carry >>= 8
            index -= 1
        data[position] = low >> 40 & 255
        data[position + 1] = low >> 32 & 255
        low = (low & (_MIN_RANGE - 1)) << 16
    registers[LOW] = low
    registers[RANGE] <<= 16
    registers[POSITION] = position + 2


@inline
def _code_split(coder: RangeCoder, zero_range: int, bit: int) -> int:
    registers = coder.registers
    low = registers[LOW]
    if registers[DECODING]:
        bit = int(low >= zero_range)
        registers[LOW] = low - (zero_range & -bit)
    else:
        registers[LOW] = low + (zero_range & -bit)
    size = zero_range + ((registers[RANGE] - 2 * zero_range) & -bit)
    registers[RANGE] = size
    if size < _MIN_RANGE:
        _shift(registers, coder.data)
    return bit


@inline
def code_raw_bit(coder: RangeCoder, bit: int) -> int:
    return _code_split(coder, coder.registers[RANGE] >> 1, bit)


@inline
def code_bit(coder: RangeCoder, probabilities: Integers, index: int, bit: int) -> int:
    """An entry holds the chance of a zero above eight bits of experience, which slows its adaptation."""
    entry = probabilities[unsigned(index)]
    chance, experience = entry >> 8, entry & 255
    bit = _code_split(coder, (coder.registers[RANGE] >> 16) * chance, bit)
    target = 65536 - MIN_PROBABILITY - ((65536 - 2 * MIN_PROBABILITY) & -bit)
    chance += ((target - chance) * _RATES[unsigned(experience)] + 32768) >> 16
    probabilities[unsigned(index)] = chance << 8 | min(experience + 1, MAX_EXPERIENCE)
    if len(coder.tally):
        coder.tally[index, bit] += 1
    return bit


@inline
def bit_cost(probabilities: Integers, index: int) -> tuple[int, int]:
    """Of a zero and of a one."""
    chance = probabilities[unsigned(index)] >> 14
    return _COSTS[unsigned(chance)], _COSTS[unsigned(1023 - chance)]
