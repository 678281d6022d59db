"""The file of an exported kernel's hidden arguments, and the C that loads it.

It is a safetensors file: the length of a JSON table, that table, and the tensors' bytes. The object code has the
offsets baked in, so it takes the whole file as one block of memory, and only a file with the very same table will do.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import struct
from collections.abc import Sequence

from pypto.ir import dtype as dt
from pypto.ir.nodes import Buffer

VERSION = 1
ALIGNMENT = 64

_START = b'{"__metadata__":{"openpto":"'
_DTYPES = {dt.BOOL: "BOOL", dt.BF16: "BF16", dt.E4M3: "F8_E4M3", dt.E5M2: "F8_E5M2", dt.E8M0: "F8_E8M0"}
_DTYPES |= {each: f"F{each.bits}" for each in (dt.FP16, dt.FP32, dt.FP64)}
_DTYPES |= {
    each: f"{'I' if each in dt.SIGNED else 'U'}{each.bits}" for each in dt.SIGNED | dt.UNSIGNED if each.bits >= 8
}

_LOADER = """\
/* Reads the weights that were exported with this kernel. Release them with free(). */
static inline int32_t {symbol}_load(const char *path, void **weights) {{
    FILE *file = fopen(path, "rb");
    *weights = NULL;
    if (!file) return PYPTO_ERROR_FILE;
    unsigned char *bytes = (unsigned char *)aligned_alloc({alignment}, {allocated}u);
    int32_t status = bytes ? PYPTO_ERROR_WEIGHTS : PYPTO_ERROR_NO_MEMORY;
    if (bytes && fread(bytes, 1, {size}u, file) == {size}u && fgetc(file) == EOF) {{
        uint64_t hash = {basis:#x}u; /* FNV-1a, of the table */
        for (size_t at = 0; at < {table}u; at++) hash = (hash ^ bytes[at]) * {prime:#x}u;
        if (hash == {hash:#x}u) status = PYPTO_OK;
    }}
    if (ferror(file)) status = PYPTO_ERROR_FILE;
    fclose(file);
    if (status == PYPTO_OK) *weights = bytes; else free(bytes);
    return status;
}}

"""
_BASIS, _PRIME = 0xCBF29CE484222325, 0x100000001B3


class WeightsLayout:
    """Where each buffer lies in the file, whose first bytes are `table`. `offsets` is in the file's order."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        entries, starts, end = dict[str, object](), {}, 0
        # The format allows no gaps, so each tensor is aligned by coming before those of a less even size.
        for buffer in sorted(buffers, key=lambda each: -math.gcd(each.bytes.const, ALIGNMENT)):
            name, size = buffer.name, buffer.bytes.const
            while name in entries:
                name += "'"
            shape = [extent.const for extent in buffer.shape] if buffer.dtype in _DTYPES else [size]
            entries[name] = {
                "dtype": _DTYPES.get(buffer.dtype, "U8"),
                "shape": shape,
                "data_offsets": [end, end + size],
            }
            starts[buffer], end = end, end + size
        metadata = {"openpto": str(VERSION), "layout": hashlib.sha256(repr(entries).encode()).hexdigest()[:32]}
        text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        self.table = struct.pack("<Q", len(text)) + text
        self.offsets = {buffer: len(self.table) + start for buffer, start in starts.items()}
        self.size = len(self.table) + end

    @property
    def first_words(self) -> tuple[int, ...]:
        """The int64s that hold the table's length, the version and the layout's digest, which every call compares."""
        return struct.unpack_from("<10q", self.table)

    def loader(self, symbol: str) -> str:
        """Returns the C function that reads the file."""
        hashed = functools.reduce(lambda hash, byte: (hash ^ byte) * _PRIME % (1 << 64), self.table, _BASIS)
        sizes = {"size": self.size, "allocated": self.size + -self.size % ALIGNMENT, "table": len(self.table)}
        return _LOADER.format(symbol=symbol, alignment=ALIGNMENT, basis=_BASIS, prime=_PRIME, hash=hashed, **sizes)


def is_exported_weights(data: bytes) -> bool:
    """Whether a file that starts with `data` is one that any release's export wrote."""
    return data[8:].startswith(_START)
