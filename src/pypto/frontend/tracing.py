"""Runs a jit kernel's Python on symbolic tensors, and gives the program that it records."""

from __future__ import annotations

import ast
import inspect
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pypto.error import InternalError, PyptoGeneralError
from pypto.frontend import control, helpers, source
from pypto.frontend.guards import Guards
from pypto.frontend.rewrite import assigned_names, own_nodes
from pypto.frontend.signature import ArgumentType, TensorParameter
from pypto.ir import nodes as ir
from pypto.ir.expr import Var, as_expr
from pypto.ir.location import Location
from pypto.ir.traverse import read_in, written_in
from pypto.language import options, recorder
from pypto.language.recorder import Recorder
from pypto.language.storage import Memory
from pypto.language.tensor import Tensor


class Trace(NamedTuple):
    program: ir.Program
    guards: Guards
    compile_stage: int | None  # if the kernel sets one of its own


def add_parameter(recording: Recorder, name: str, kind: ArgumentType) -> Memory:
    extents = []
    for axis, size in enumerate(kind.shape):
        var = Var(f"{name}_dim{axis}", 0, ir.MAX_EXTENT)
        recording.declare(var)
        extents.append(var.expr if size is None else as_expr(size))
    recording.parameters.append(ir.Buffer(name, kind.dtype, tuple(extents), is_parameter=True))
    return Memory(name, recording, recording.parameters[-1].ref, recording.top)


def trace(
    function: types.FunctionType,
    parameters: Sequence[tuple[TensorParameter, ArgumentType]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    groups: Mapping[str, object],
) -> Trace:
    body = inspect.unwrap(function)
    tree = source.find(body.__code__, body.__globals__)
    statements = tree.body if isinstance(tree, ast.FunctionDef) else []
    _refuse_return(statements, body.__code__)
    guards = Guards()
    outer = recorder.active(), helpers.reached.callback, control.trace.carries, control.trace.loops
    helpers.reached.callback, control.trace.carries = guards.watch, {}
    try:
        while True:  # until the trace finds no new name that a loop must carry
            known, control.trace.loops = dict(control.trace.carries), []
            recording = Recorder(function.__name__, sys._getframe())
            recorder.activate(recording)
            try:
                with options.scope(**groups):
                    ambient = options.lookup("host.compile_stage")
                    helpers.callee(function)(*_symbolic_arguments(recording, parameters), *args, **kwargs)
                    stage = options.lookup("host.compile_stage")
                if known == control.trace.carries:
                    program = recording.finish()
                    break
            except InternalError:
                raise
            except Exception as error:
                if known == control.trace.carries:
                    _raise_located(error)
    finally:
        recorder.activate(outer[0])
        helpers.reached.callback, control.trace.carries, control.trace.loops = outer[1:]
    guards.settle()
    _warn_of_rebound_outputs(program, statements, body.__code__)
    is_own = stage != ambient or "compile_stage" in (groups.get("host_options") or {})  # type: ignore[operator]
    return Trace(program, guards, stage if is_own else None)


def _raise_located(error: Exception) -> None:
    wrapped = recorder.located(error, traceback.walk_tb(error.__traceback__))
    raise wrapped from (wrapped.__cause__ if wrapped is error else error)


def _symbolic_arguments(
    recording: Recorder, parameters: Sequence[tuple[TensorParameter, ArgumentType]]
) -> list[Tensor]:
    tensors = []
    for parameter, kind in parameters:
        memory = add_parameter(recording, parameter.name, kind)
        for axis, symbol in parameter.symbols.items():
            recording.symbols.setdefault(symbol, memory.shape[axis])
        tensors.append(Tensor.holding(memory, kind.format))
    return tensors


def _refuse_return(statements: list[ast.stmt], code: types.CodeType) -> None:
    for node in own_nodes(statements):
        if isinstance(node, ast.Return):
            where = Location(code.co_filename, node.lineno, code.co_name).render()
            error = PyptoGeneralError(SyntaxError(f"a kernel cannot return. Write `out[:] = result` instead\n{where}"))
            error.node = node
            raise error


def _warn_of_rebound_outputs(program: ir.Program, statements: list[ast.stmt], code: types.CodeType) -> None:
    written = written_in(program.body) & set(program.parameters)
    used = written | read_in(program.body) if written else set()
    idle = {buffer.name for buffer in program.parameters if buffer not in used}
    for node in own_nodes(statements):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for name in sorted(idle & assigned_names([node])):
                idle.remove(name)
                message = f"`{name} = ...` only rebinds the name, so the argument is not written. Use `{name}[:] = ...`"
                recorder.warn(message, Location(code.co_filename, node.lineno, code.co_name))
