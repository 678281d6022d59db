"""Bounds on the results of integer opcodes."""

import operator
import random

import pytest

from pypto.ir.dtype import INT8, UINT8
from pypto.ir.opcodes import result_range

MEANINGS = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "add": operator.add,
    "sub": operator.sub,
    "shl": lambda a, b: a << b if 0 <= b < 8 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 8 else 8),
    "remainder": lambda a, b: a % b if b else 0,
    "floor_div": lambda a, b: a // b if b else 0,
}


@pytest.mark.parametrize("dtype", [INT8, UINT8], ids=str)
@pytest.mark.parametrize("opcode", MEANINGS)
def test_every_result_is_in_range(opcode, dtype):
    rng, (least, most) = random.Random(0), dtype.int_range

    def some_range():
        low = max(rng.choice([rng.randint(least, most), rng.randint(-2, 9)]), least)
        return low, min(low + rng.choice([0, 0, 3, 15]), most)

    for _ in range(200):
        (a, b), (c, d) = some_range(), some_range()
        low, high = result_range(opcode, dtype, (a, b), (c, d))
        results = [dtype.wrap(MEANINGS[opcode](x, y)) for x in range(a, b + 1) for y in range(c, d + 1)]
        assert least <= low <= min(results) and max(results) <= high <= most
