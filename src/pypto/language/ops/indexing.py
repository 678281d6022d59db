"""`t[key]` and `t[key] = value`."""

from __future__ import annotations

from typing import Any, NamedTuple

from pypto.error import FeError, type_error, value_error
from pypto.ir.expr import ONE, ZERO, Expr, as_exprs
from pypto.language import floats, ops, tiles
from pypto.language.ops.elements import element, set_element
from pypto.language.recorder import current
from pypto.language.scalar import SymbolicScalar, is_scalar, to_expr
from pypto.language.tensor import Tensor, require_tensor, rounded


class Span(NamedTuple):
    start: Expr
    length: Expr
    is_scalar: bool


def _is_whole(tensor: Tensor, key: object) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    bare = all(isinstance(x, slice) and x.start is None and x.stop is None and x.step is None for x in parts)
    return bare and (len(parts) == 1 or tensor.is_empty() or len(parts) <= tensor.dim)


def _spans(tensor: Tensor, key: object, writing: bool = False) -> list[Span]:
    shape = tensor.storage.shape
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    given = len(parts) - len(ellipses)
    if len(ellipses) > 1 or given > len(shape):
        raise FeError(IndexError(f"a tensor of {len(shape)} axes takes at most that many indices, and one `...`"))
    gap = ellipses[0] if ellipses else given
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - given)
    if writing:  # the value gives the extents
        parts = [slice(part.start, None, part.step) if isinstance(part, slice) else part for part in parts]
    return [_span(part, extent) for part, extent in zip(parts, shape, strict=True)]


def _span(part: object, extent: Expr) -> Span:
    def bound(value: object, default: Expr) -> Expr:
        if value is None:
            return default
        at = to_expr(value, "an index")
        return at + extent if at.high < 0 and not isinstance(value, SymbolicScalar) else at

    if isinstance(part, slice):
        if part.step is not None and to_expr(part.step, "a step") != ONE:
            value_error(f"a slice must have step 1, not {part.step}")
        start = bound(part.start, ZERO)
        return Span(start, current().intermediates.cancelled(bound(part.stop, extent) - start), False)
    if isinstance(part, bool) or not is_scalar(part):
        type_error(f"an index is an int, a SymbolicScalar, a slice or `...`, not {type(part).__name__}")
    return Span(bound(part, ZERO), ONE, True)


def read(tensor: Tensor, key: object) -> Tensor | SymbolicScalar | floats.SymbolicFloat:
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        return ops.gather(tensor, key.start, key.stop)
    if _is_whole(tensor, key):
        return tensor
    spans = _spans(tensor, key)
    if all(span.is_scalar for span in spans):
        return element(tensor, tuple(span.start for span in spans))
    for axis, span in enumerate(spans):
        if not span.length.is_const:
            value_error(
                f"the slice on axis {axis} has the run-time length `{span.length}`, and a tile needs a static one. "
                "Use pypto.view with a fixed shape and a valid_shape"
            )
    box = ops.view(tensor, [span.length.const for span in spans], [SymbolicScalar.of(span.start) for span in spans])
    kept = [span.length.const for span in spans if not span.is_scalar]
    return box if len(kept) == len(spans) else ops.reshape(box, kept)


def write(tensor: Tensor, key: object, value: Any) -> None:
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        ops.scatter_(tensor, key.start, key.stop, value)
        return
    if _is_whole(tensor, key):
        tensor.move(value)
        return
    spans = _spans(tensor, key, writing=True)
    corner = tuple(span.start for span in spans)
    if all(span.is_scalar for span in spans):
        set_element(tensor, corner, value)
        return
    source = require_tensor(value, "the value written to a slice")
    if any(span.is_scalar for span in spans):
        tile = rounded(source)
        if len(tile.shape) != sum(not span.is_scalar for span in spans):
            value_error(f"the value has shape {list(tile.shape)}, but must have one axis for each slice of the key")
        extents = iter(tile.shape)
        shape = tuple(1 if span.is_scalar else next(extents) for span in spans)
        source = Tensor.of(tiles.reshape(tile, shape, as_exprs(shape)))
    ops.assemble(source, [SymbolicScalar.of(at) for at in corner], tensor)
