"""Byte counts that saturate, where plain scalar expressions would wrap round."""

from __future__ import annotations

from collections.abc import Iterator

from pypto.ir import expr as ex
from pypto.ir.expr import ONE, Expr, Op, as_expr
from pypto.ir.nodes import Buffer, Index

TOO_MANY = 1 << 62  # stands for this and any larger count. No memory has so many bytes


def byte_count(buffer: Buffer) -> Expr:
    """The bytes of a dense buffer, or `TOO_MANY`."""
    return ex.select(is_countable(buffer.shape, buffer.dtype.bytes), buffer.bytes, as_expr(TOO_MANY))


def is_possible(extent: Expr) -> Expr:
    """1 if a tile can have this dynamic extent: it is not negative, and no product in it has wrapped."""
    return ex.minimum(ex.is_nonneg(extent), *_products_fit(extent))


def is_countable(shape: Index, unit: int = 1) -> Expr:
    """1 if `unit` times the extents is at most `TOO_MANY`, and no extent is itself a product that has wrapped."""
    fits, total = [], as_expr(unit)
    for extent in shape:
        fits.append(_product_fits(total, extent))
        total *= extent
    is_empty = ex.is_zero(ex.minimum(ONE, *shape))
    exact = (test for extent in shape for test in _products_fit(extent))
    return ex.minimum(ex.maximum(ex.minimum(ONE, *fits), is_empty), *exact)


def _product_fits(a: Expr, b: Expr) -> Expr:
    if max(-a.low, a.high) * max(-b.low, b.high) <= TOO_MANY:
        return ONE
    return ex.at_most(ex.maximum(a, -a), as_expr(TOO_MANY) // ex.maximum(b, -b, 1))


def _products_fit(value: Expr) -> Iterator[Expr]:
    for atom, weight in value.terms:
        if abs(weight) > 1:
            yield _product_fits(atom.expr, as_expr(weight))
        if isinstance(atom, Op):
            if atom.kind == "mul":
                yield _product_fits(*atom.args)
            for arg in atom.args:
                yield from _products_fit(arg)
