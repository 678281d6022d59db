"""Records `Print` nodes: for `debug_print`, and for the calls that print only during verification."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64
from pypto.ir.expr import Expr, as_exprs, truth
from pypto.language import recording
from pypto.language.scalars.element import Element
from pypto.language.scalars.floats import SymbolicFloat, is_run_time
from pypto.language.scalars.integers import SymbolicScalar, SymInt
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.tensor import Tensor, rounded

Part = str | Expr | Tensor | SymbolicFloat


def debug_print(*values: object, cond: SymInt = 1, sep: str = " ", end: str = "\n") -> None:
    """Prints each time that the kernel gets here and `cond` is not 0. Loops around it run in order.

    Of a tensor it prints the valid part. Scalars may be inside lists and tuples, as in `tile.valid_shape`.
    """
    recording.require_kernel("pypto.debug_print")
    recording.note_extension("debug_print")
    record([*parts_of(values, str(sep)), str(end)], cond, "debug")


def parts_of(values: Iterable[object], separator: str) -> Iterator[Part]:
    for number, value in enumerate(values):
        yield separator if number else ""
        value = value.given if isinstance(value, Element) and is_run_time(value.given) else value
        value = value.as_fill_value() if isinstance(value, SymbolicScalar) else value
        if isinstance(value, Tensor | SymbolicFloat):
            yield value
        elif isinstance(value, SymbolicScalar):
            yield to_expr(value)
        elif isinstance(value, list | tuple) and _has_run_time_values(value):
            brackets = "[]" if isinstance(value, list) else "()"
            yield from (brackets[0], *parts_of(value, ", "), brackets[1])
        else:
            yield str(value.value if isinstance(value, Element) else value)


def _has_run_time_values(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_run_time_values, value))
    return isinstance(value, Tensor | SymbolicScalar | SymbolicFloat)


def record(parts: Iterable[Part], cond: SymInt, purpose: ir.Purpose) -> None:
    """Records a node for each tensor with the text before it, and one for the text after the last."""
    recorder, nodes = recording.current(), []
    text: list[str | Expr] = []
    for part in parts:
        if isinstance(part, Tensor | SymbolicFloat):
            nodes += _nodes_for(part, tuple(text), purpose)
            text = []
        elif part != "":
            text.append(part)
    nodes += [ir.Print(purpose, tuple(text))] if text else []
    recorder.either(
        truth(to_expr(cond != 0 if isinstance(cond, SymbolicScalar) else cond, "`cond`")),
        lambda: list(map(recorder.emit, nodes)),
        lambda: None,
    )


def _nodes_for(tensor: Tensor | SymbolicFloat, text: tuple[str | Expr, ...], purpose: ir.Purpose) -> ir.Block:
    """Returns the nodes that print `tensor`. A `Print` reads a buffer, so a tile is first moved into one."""
    if isinstance(tensor, SymbolicFloat):  # an array of no axes prints as a bare number
        shown = ir.Buffer("printed", FP64, as_exprs([1]), addressed=False)
        return [ir.Move(shown, tensor.tile()), ir.Print(purpose, text, ir.Ref(shown, FP64, ()), ())]
    storage = tensor.storage
    if isinstance(storage, Memory) and storage.is_live:
        return [ir.Print(purpose, text, storage.ref, storage.shape)]
    tile = rounded(tensor)
    shown = ir.Buffer("printed", tile.dtype, as_exprs(tile.shape), addressed=False)
    return [ir.Move(shown, tile), ir.Print(purpose, text, shown.ref, tile.valid)]
