"""How the operands of the tensor cores lie in a warp's registers, and in shared memory.

Registers hold a matrix in pieces of eight rows. Four neighbouring lanes share a row, and each has a few of its columns.
"""

from __future__ import annotations

import numpy as np

from tools.simulated_gpu.arithmetic import BITS, decoded


def _pieces(registers: list[np.ndarray], kind: str) -> np.ndarray:
    """Returns an array by register, warp, row and column."""
    values = decoded(np.stack(registers).view(BITS[kind]), kind).astype(np.float64)
    return values.reshape(len(registers), len(registers[0]) // 32, 8, -1)


def left_operand(registers: list[np.ndarray], kind: str) -> np.ndarray:
    """Returns each warp's 16 rows by K."""
    pieces = _pieces(registers, kind)
    return np.concatenate(np.concatenate([pieces[0::2], pieces[1::2]], 2), 2)


def right_operand(registers: list[np.ndarray], kind: str) -> np.ndarray:
    """Returns each warp's K by 8 columns."""
    return np.concatenate(_pieces(registers, kind), 2).swapaxes(1, 2)


def in_registers(product: np.ndarray) -> np.ndarray:
    """Returns each warp's 16 rows by N as an array by register and thread."""
    warps, _, columns = product.shape
    return product.reshape(warps, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1)


def transposed(register: np.ndarray) -> np.ndarray:
    """Transposes each warp's 8 by 8 matrix of 16-bit elements."""
    return register.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel().view(np.uint32)


def row_addresses(addresses: np.ndarray, matrix: int) -> np.ndarray:
    """Returns each thread's four bytes of one matrix of an `ldmatrix` or `stmatrix`. Eight lanes point at its rows."""
    rows = addresses.reshape(-1, 4, 8)[:, matrix]
    return (rows[:, :, None] + np.arange(0, 16, 4)).ravel()


def described(descriptor: int, rows: int, depth: int, size: int, is_transposed: bool) -> np.ndarray:
    """Returns the addresses of the `rows` by `depth` elements of `size` bytes that a `wgmma` descriptor points at."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]  # the bytes that are swizzled together
    row, k = np.ogrid[:rows, :depth]
    if not is_transposed:
        along = k * size if width > 16 else k * size // 16 * leading + k * size % 16
        offsets = row // 8 * stride + row % 8 * width + along
    else:
        across, along = (leading, stride) if width > 16 else (stride, leading)
        offsets = row * size % width + row * size // width * across + k % 8 * width + k // 8 * along
    return (start + offsets) ^ ((start + offsets) >> 7 & width // 16 - 1) << 4
