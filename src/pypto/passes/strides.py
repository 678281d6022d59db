"""Gives a program the strides of one call's arguments. It was recorded as if all were contiguous."""

from __future__ import annotations

import dataclasses

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.expr import Var
from pypto.ir.traverse import BlockRewriter, Substitution
from pypto.passes.copies import copy_box, copy_flat, defer_copies


def with_strides(program: ir.Program, pattern: AliasPattern) -> ir.Program:
    """Returns `program` with `pattern`'s strides. Each axis of a strided argument adds a scalar, known or not."""
    if not any(each.strides for each in pattern):
        return program
    renamed, scalars = Substitution(), list(program.scalars)
    parameters = list(program.parameters)
    for number, (buffer, (_, origin, known)) in enumerate(zip(program.parameters, pattern, strict=True)):
        given = [Var(f"{buffer.name}_stride{axis}", 0, ir.MAX_EXTENT) for axis in range(len(known))]
        strides = ex.as_exprs(var.expr if value is None else value for var, value in zip(given, known, strict=True))
        scalars += given
        if strides:
            if buffer.is_packed:  # torch counts bytes
                strides = (*(stride * 2 for stride in strides[:-1]), strides[-1])
            if origin != number and parameters[origin].dtype.bits == buffer.dtype.bits:
                strides = parameters[origin].strides  # so that the same element has the same address
            parameters[number] = renamed.objects[buffer] = dataclasses.replace(buffer, strides=strides)

    class Strider(BlockRewriter):
        def rewrite(self, original: ir.Node) -> ir.Block:
            return _by_elements(self.copy(original))

    body = Strider(renamed).block(defer_copies(dataclasses.replace(program, pattern=pattern)).body)
    return dataclasses.replace(program, parameters=parameters, body=body, scalars=tuple(scalars))


def _by_elements(node: ir.Node) -> ir.Block:
    """Returns `node`, or element-wise code in its place if it treats a strided buffer as contiguous bytes."""
    match node:
        case ir.Copy(target=target, source=source) if target.strides or source.strides:
            in_order = copy_flat(node, (target if target.strides else source).dtype)
            if (len(target.shape), target.dtype) != (len(source.shape), source.dtype):
                return [in_order]
            differs = ex.maximum(0, *(ex.truth(a - b) for a, b in zip(target.shape[1:], source.shape[1:], strict=True)))
            return [ir.If(differs, [in_order], [copy_box(target.ref, source.ref, node.loc)], loc=node.loc)]
        case ir.Print(ref=ir.Ref() as ref) if ref.buffer.strides:
            local = ir.Buffer(ref.buffer.name, ref.dtype, tuple(ex.maximum(extent, 0) for extent in ref.shape))
            made = [] if local.is_static else [ir.Allocate(local, loc=node.loc)]
            return [*made, copy_box(local.ref, ref, node.loc), dataclasses.replace(node, ref=local.ref)]
    return [node]
