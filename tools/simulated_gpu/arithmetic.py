"""The instructions that each thread computes alone. A register is an array of unsigned integers, one a thread.

An approximate instruction, such as `ex2.approx`, gives the accurate result.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from tools.simulated_gpu.libcuda import library
from tools.simulated_gpu.ptx import Instruction, UnsupportedError

Reader = Callable[[int, str], np.ndarray]  # gives an operand's value, from its number and a type

VALUES = {f"{kind}{n}": np.dtype(f"{'i' if kind == 's' else 'u'}{n // 8}") for kind in "bus" for n in (8, 16, 32, 64)}
VALUES |= {"pred": np.dtype(bool), "f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
BITS = {name: dtype if name == "pred" else np.dtype(f"u{dtype.itemsize}") for name, dtype in VALUES.items()}
BITS |= {"bf16": BITS["b16"]} | dict.fromkeys(["f16x2", "bf16x2", "s16x2", "u16x2"], BITS["b32"])

_ROUNDINGS = {"rz": 1, "rm": 2, "rp": 3}  # as `set_rounding` numbers them
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def decoded(bits: np.ndarray, kind: str) -> np.ndarray:
    """Returns the values of `bits`. A 16-bit float becomes a double, and a packed pair becomes two neighbours."""
    if kind.endswith("x2"):
        return decoded(bits.view(np.uint16), kind[:-2])
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return bits.view(np.float16).astype(np.float64) if kind == "f16" else bits.view(VALUES[kind])


def encoded(values: np.ndarray, kind: str) -> np.ndarray:
    if kind.endswith("x2"):
        return encoded(values, kind[:-2]).view(np.uint32)
    if kind == "bf16":
        unit = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
        bits = ((np.rint(values / unit) * unit).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    else:
        bits = values.astype(VALUES[kind], copy=False).view(BITS[kind])
    if kind in ("f16", "bf16", "f32") and (is_nan := values != values).any():
        return np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits)  # a GPU has one NaN of these types
    return bits


def flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def compute(instruction: Instruction, read: Reader) -> np.ndarray:
    """Returns the bits of the result, which is operand 0."""
    opcode, kind = instruction.opcode, instruction.types[-1]
    if opcode in _SPECIAL:
        return _SPECIAL[opcode](instruction, read)
    operands = [read(number, kind) for number in range(1, len(instruction.operands))]
    if "f" in kind:
        return encoded(_float(instruction, operands), kind)
    instruction.require_only({"relu"})
    result = _INTEGER[opcode](*operands)
    return encoded(np.maximum(result, 0) if "relu" in instruction.modifiers else result, kind)


def _rounded(instruction: Instruction, function: Callable[[], np.ndarray]) -> np.ndarray:
    """Calls `function` with the processor rounding as the instruction asks."""
    if _ROUNDINGS.keys().isdisjoint(instruction.modifiers):
        return function()
    if "f16" in instruction.types[0]:  # those are rounded in software
        raise UnsupportedError
    library().set_rounding(next(_ROUNDINGS[each] for each in instruction.modifiers if each in _ROUNDINGS))
    try:
        return function()
    finally:
        library().set_rounding(0)


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    result, function = np.empty_like(a), library().fma32 if a.itemsize == 4 else library().fma64
    function(a.tobytes(), b.tobytes(), c.tobytes(), result.ctypes, len(a))
    return result


def _extreme(is_max: bool, keeps_nan: bool, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    function = [[np.fmin, np.minimum], [np.fmax, np.maximum]][is_max][keeps_nan]
    return np.where(a == b, np.where(np.signbit(a) == is_max, b, a), function(a, b))  # -0 is less than 0


_FLOAT = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": _fma, "neg": np.negative}
_FLOAT |= {"abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal, "ex2": np.exp2, "lg2": np.log2}
_FLOAT |= {"rsqrt": lambda x: 1 / np.sqrt(x), "copysign": lambda sign, x: np.copysign(x, sign)}
_FLOAT_MODIFIERS = {"rn", "ftz", "approx", "full", "NaN", *_ROUNDINGS}


def _float(instruction: Instruction, operands: list[np.ndarray]) -> np.ndarray:
    instruction.require_only(_FLOAT_MODIFIERS)
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode in ("min", "max"):
        function = functools.partial(functools.reduce, functools.partial(_extreme, opcode == "max", "NaN" in modifiers))
        return function(map(flushed, operands) if "ftz" in modifiers else operands)
    if "ftz" in modifiers:
        return flushed(_rounded(instruction, lambda: _FLOAT[opcode](*map(flushed, operands))))
    return _rounded(instruction, lambda: _FLOAT[opcode](*operands))


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~b, np.fmod(a, b))  # what a division by zero gives is unspecified


def _each(function: Callable[[int], int]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: np.array([function(value) for value in values.tolist()], values.dtype)


def _lop3(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    rows = (row for row in range(8) if table[0] >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(operator.or_, terms, a & 0)


def _prmt(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), nibbles & 7, 1)
    return np.where(nibbles & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]


def _bfi(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    mask = (1 << length) - 1 << start
    return base & ~mask | field << start & mask


_INTEGER = {"add": np.add, "sub": np.subtract, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_INTEGER |= {"not": np.invert, "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum}
_INTEGER |= {"rem": _remainder, "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)}
_INTEGER |= {"lop3": _lop3, "prmt": _prmt, "bfi": _bfi, "popc": _each(int.bit_count)}
_INTEGER["clz"] = lambda a: 8 * a.itemsize - _each(int.bit_length)(a)
_INTEGER["brev"] = lambda a: _each(lambda value: int(f"{value:0{8 * a.itemsize}b}"[::-1], 2))(a)


def _shift(instruction: Instruction, read: Reader) -> np.ndarray:
    """NumPy agrees with PTX on a count of the whole width."""
    a = read(1, kind := instruction.types[0])
    count = np.minimum(read(2, "u32"), 8 * a.itemsize).astype(a.dtype)
    return encoded(a << count if instruction.opcode == "shl" else a >> count, kind)


def _funnel_shift(instruction: Instruction, read: Reader) -> np.ndarray:
    both, count = read(2, "u32").astype(np.uint64) << 32 | read(1, "u32"), read(3, "u32")
    count = count & 31 if "wrap" in instruction.modifiers else np.minimum(count, 32)
    return encoded(both << count >> 32 if "l" in instruction.modifiers else both >> count, "u32")


def _extract(instruction: Instruction, read: Reader) -> np.ndarray:
    a = read(1, kind := instruction.types[0])
    start, length = (read(number, "u32").astype(a.dtype) for number in (2, 3))
    spare = 8 * a.itemsize - length
    return encoded(a >> start << spare >> spare, kind)


def _multiply(instruction: Instruction, read: Reader) -> np.ndarray:
    a, b = (read(number, kind := instruction.types[0]) for number in (1, 2))
    if "f" in kind:
        return encoded(_float(instruction, [a, b]), kind)
    instruction.require_only({"lo", "hi", "wide"})
    width = 8 * a.itemsize
    if "wide" in instruction.modifiers:
        kind = f"{kind[0]}{2 * width}"
    if "hi" in instruction.modifiers:
        exact = object if width == 64 else VALUES[f"{kind[0]}64"]
        product = (a.astype(exact) * b.astype(exact) >> width).astype(a.dtype)
    else:
        product = a.astype(VALUES[kind], copy=False) * b
    return encoded(product + read(3, kind) if instruction.opcode == "mad" else product, kind)


def with_carry(instruction: Instruction, read: Reader, carry: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the result and the carry of one word of a long sum, difference or product."""
    opcode, kind = instruction.opcode, instruction.types[0]
    width = 8 * BITS[kind].itemsize
    a, b = (read(number, kind).astype(object) for number in (1, 2))
    if opcode.startswith("mad"):
        a, b = a * b >> width * ("hi" in instruction.modifiers), read(3, kind).astype(object)
    b = b % (1 << width) + (carry.astype(int).astype(object) if opcode.endswith("c") else 0)
    total = a % (1 << width) + (-b if opcode.startswith("sub") else b)
    return (total % (1 << width)).astype(BITS[kind]), total >> width != 0


def _dot(instruction: Instruction, read: Reader) -> np.ndarray:
    (first, second), count = instruction.types, int(instruction.opcode[2])
    a = read(1, "b32").view(VALUES[f"{first[0]}{32 // count}"]).reshape(-1, count).astype(np.int64)
    b = read(2, "b32").view(VALUES[f"{second[0]}8"]).reshape(-1, 4)
    return encoded((a * (b[:, 2:] if "hi" in instruction.modifiers else b[:, :count])).sum(1) + read(3, "s32"), "s32")


def _convert(instruction: Instruction, read: Reader) -> np.ndarray:
    instruction.require_only({"rn", "ftz", "sat", *_ROUNDINGS, *_TO_INTEGER})
    (target, source), modifiers = instruction.types, instruction.modifiers
    if target.endswith("x2"):
        return _rounded(instruction, lambda: encoded(np.stack([read(2, source), read(1, source)], 1).ravel(), target))
    x = flushed(read(1, source)) if "ftz" in modifiers else read(1, source)
    for name in _TO_INTEGER.keys() & modifiers:
        x = _TO_INTEGER[name](x)
    if "f" in target:
        x = np.clip(np.nan_to_num(x), 0, 1) if "sat" in modifiers else x
        return _rounded(instruction, lambda: encoded(x, target))
    result = x.astype(VALUES[target])
    if "f" in source or "sat" in modifiers:
        limits = np.iinfo(result.dtype)
        result[x <= limits.min], result[x >= limits.max] = limits.min, limits.max
        result.view(BITS[target])[x != x] = 1 << limits.bits - 1 if "64" in target + source else 0
    return result.astype(np.uint64) if target[0] == "s" else result  # its register may be wider


_TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def _compare(instruction: Instruction, read: Reader) -> np.ndarray:
    (test, *rest), kind = instruction.modifiers, instruction.types[0]
    a, b = (flushed(read(number, kind)) if "ftz" in rest else read(number, kind) for number in (1, 2))
    if "f" not in kind:
        result = _TESTS[test](a, b)
    elif test in ("nan", "num"):
        result = ((a != a) | (b != b)) == (test == "nan")
    else:
        result = np.where((a != a) | (b != b), test.endswith("u"), _TESTS[test[:2]](a, b))
    return _INTEGER[rest[0]](result, read(3, "pred")) if len(instruction.operands) > 3 else result


def _select(instruction: Instruction, read: Reader) -> np.ndarray:
    kind = f"b{8 * BITS[instruction.types[0]].itemsize}"
    return np.where(read(3, "pred"), read(1, kind), read(2, kind))


_SPECIAL = {"shl": _shift, "shr": _shift, "shf": _funnel_shift, "bfe": _extract, "mul": _multiply, "mad": _multiply}
_SPECIAL |= {"dp4a": _dot, "dp2a": _dot, "cvt": _convert, "setp": _compare, "selp": _select}

OPCODES = {*_SPECIAL, *_INTEGER, *_FLOAT}
