"""The names that saved programs use, and what each stands for in the IR. Users keep these names in files.

A saved name never changes. `axis` stands for the field or string of the same spelling. If that is renamed to `dim`,
write `axis=dim` here; if a class is renamed, its key stays. A new name needs a new `VERSION`, so that an earlier
release can say why it cannot read the file. A new field also needs a default that keeps the meaning of older files.
"""

from __future__ import annotations

from pypto.ir import exchanges
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.extents import DynamicExtent
from pypto.ir.opcodes import Rounding

VERSION = 3  # 2 added `Check`, `hides_padding` and `named_axes`, and 3 adds `Extent` and `stops`


class Names:
    """Maps saved names to the IR's, and back. `Names("source axis=dim")` has two."""

    def __init__(self, text: str) -> None:
        self.in_ir = {word.partition("=")[0]: word.rpartition("=")[2] for word in text.split()}
        self.in_file = {name: saved for saved, name in self.in_ir.items()}


_TILE = "dtype shape valid"
_TRANSFER = "site tensor window mode pe offsets extents"
_COUNTER = "site tensor bank counter value label offsets"

# For each kind of entry, its class and its fields.
KINDS: dict[str, tuple[type, Names]] = {
    "Sum": (Expr, Names("const terms")),
    "Op": (Op, Names("kind args")),
    "Extent": (DynamicExtent, Names("expr")),
    "Var": (Var, Names("name least most")),
    "Axis": (ir.Placeholder, Names("number extent")),
    "Lookup": (ir.Lookup, Names("number")),
    "Buffer": (ir.Buffer, Names("name dtype shape is_external addressed strides")),
    "Ref": (ir.Ref, Names("buffer dtype shape")),
    "Register": (ir.Register, Names("name least most")),
    "Fill": (ir.Fill, Names(f"{_TILE} value undefined")),
    "Position": (ir.Position, Names(f"{_TILE} value")),
    "Load": (ir.Load, Names(f"{_TILE} ref index lookups")),
    "Remap": (ir.Remap, Names(f"{_TILE} source index lookups zero_outside hides_padding")),
    "Concat": (ir.Concat, Names(f"{_TILE} pieces axis")),
    "Elementwise": (ir.Elementwise, Names(f"{_TILE} opcode operands ties hides_padding")),
    "Cast": (ir.Cast, Names(f"{_TILE} source rounding saturate")),
    "Bitcast": (ir.Bitcast, Names(f"{_TILE} source stops")),
    "Reduce": (ir.Reduce, Names(f"{_TILE} combiner source axis ties")),
    "Scan": (ir.Scan, Names(f"{_TILE} combiner source")),
    "Sort": (ir.Sort, Names(f"{_TILE} source descending")),
    "Matmul": (ir.Matmul, Names(f"{_TILE} a b")),
    "Store": (ir.Store, Names("ref index value mode lookups skips_negative promised_parallel")),
    "Move": (ir.Move, Names("buffer value")),
    "Allocate": (ir.Allocate, Names("buffer")),
    "Copy": (ir.Copy, Names("target source")),
    "ReadScalar": (ir.ReadScalar, Names("var ref index")),
    "Get": (ir.Get, Names("var register")),
    "Set": (ir.Set, Names("register value")),
    "Print": (ir.Print, Names("purpose text ref valid")),
    "Check": (ir.Check, Names("condition error message number")),
    "Loop": (ir.Loop, Names("var trips body label promised_parallel progression private until")),
    "If": (ir.If, Names("condition then otherwise")),
    "Program": (ir.Program, Names("name parameters body pattern scalars in_order")),
    "Symmetric": (exchanges.Symmetric, Names("name group size dtype shape banks")),
    "Member": (exchanges.Member, Names("site var group")),
    "Create": (exchanges.Create, Names("site tensor")),
    "Open": (exchanges.Open, Names(_TRANSFER)),
    "Close": (exchanges.Close, Names(_TRANSFER)),
    "Signal": (exchanges.Signal, Names(f"{_COUNTER} pe adds")),
    "Wait": (exchanges.Wait, Names(f"{_COUNTER} clears")),
    "ClearCounters": (exchanges.ClearCounters, Names("site tensor")),
}

# The strings that a field of this saved name may hold. Those of any other field are free text.
CHOICES: dict[str, Names] = {
    "opcode": Names("""
        neg abs floor ceil trunc rint sqrt exp exp2 expm1 sigmoid log log2 log10 log1p
        sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc cbrt
        add sub mul max min div fmod floor_div remainder pow atan2 hypot copysign gcd
        not and or xor shl shr eq ne lt le gt ge where"""),
    "kind": Names("mul div mod min max nonneg zero select"),
    "combiner": Names("add mul max min"),
    "mode": Names("set add mul get"),
    "ties": Names("shared first second"),
    "stops": Names("gradient derivation"),
    "purpose": Names("debug verify save"),
    **dict.fromkeys(["bank", "banks"], Names("barrier")),
}

# For each enum, its class and its members.
ENUMS: dict[str, tuple[type[DataType | Rounding], Names]] = {
    "DataType": (
        DataType,
        Names("""
            DT_BOOL DT_INT4 DT_INT8 DT_INT16 DT_INT32 DT_INT64 DT_UINT8 DT_UINT16 DT_UINT32 DT_UINT64
            DT_FP16 DT_BF16 DT_FP32 DT_DOUBLE DT_FP8 DT_FP8E4M3 DT_FP8E5M2 DT_FP8E8M0 DT_HF8 DT_HF4
            DT_FP4_E2M1 DT_FP4_E1M2 DT_FP4_E2M1X2 DT_FP4_E1M2X2 DT_BOTTOM"""),
    ),
    "Rounding": (Rounding, Names("EVEN AWAY FLOOR CEIL TRUNC ODD")),
}
