"""Runs a jit kernel's Python on symbolic tensors, and gives the program that it records."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pypto import checker
from pypto.error import NotStaticError, PyptoError, PyptoGeneralError, cause_of
from pypto.frontend import warned
from pypto.frontend.call_forms import as_given
from pypto.frontend.parameters import Arguments, ArgumentType, Parameters
from pypto.frontend.results import Results, ResultTypes, is_complete
from pypto.ir import nodes as ir
from pypto.ir.expr import Var, as_expr
from pypto.ir.fingerprint import fingerprint
from pypto.ir.location import Location
from pypto.language import options
from pypto.language.recording import Recorder, note_extension
from pypto.language.tensor.lost_writes import Updates
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.tensor import Tensor
from pypto.tools import requests
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.places import leaves, map_leaves
from pypto.tracing.control_flow.raising import keeping_refusals
from pypto.tracing.control_flow.stale import known, refuse_at
from pypto.tracing.control_flow.trace import to_fixed_point
from pypto.tracing.definitions import Definition, definition_of, is_inheritable
from pypto.tracing.guards import nondeterminism
from pypto.tracing.guards.assumptions import Guards
from pypto.tracing.guards.reads import Reads
from pypto.tracing.guards.traced_numbers import Formula, Numbers, Origin
from pypto.tracing.hooks import calls
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.rewrite import callees
from pypto.tracing.sameness import constant_key, identical_parts

_UNANNOTATED = "a kernel cannot return a value without saying so. Add `-> pypto.Tensor`, or write `out[:] = result`"
_NOT_RETURNED = "a call with pypto.from_torch tensors returns nothing, so this is lost. Write it into one of them"


class Traced(NamedTuple):
    program: ir.Program
    types: tuple[ArgumentType, ...]  # the arguments', with static sizes if the kernel needs those
    results: ResultTypes
    guards: Guards
    compile_stage: int | None  # if the kernel sets one of its own
    findings: list[checker.Finding]
    requests: requests.Requests
    numbers: Formula
    at_run_time: frozenset[Origin]  # the numbers that it is good for any value of


def add_parameter(recorder: Recorder, name: str, kind: ArgumentType) -> Memory:
    extents = []
    for axis, size in enumerate(kind.shape):
        var = Var(f"{name}_dim{axis}", 0, ir.MAX_EXTENT)
        recorder.scalars.declare(var)
        extents.append(var.expr if size is None else as_expr(size))
    recorder.parameters.append(ir.Buffer(name, kind.dtype, tuple(extents), is_external=True))
    return Memory(name, recorder, recorder.parameters[-1].ref, recorder.top)


def trace(
    function: types.FunctionType,
    parameters: Parameters,
    arguments: Arguments,
    groups: Mapping[str, Any],
    limits: checker.Limits,
    changing: Sequence[Origin] = (),
) -> Traced:
    """As many of the `changing` numbers as can be are left to run time."""

    def attempt(origins: frozenset[Origin], bounds: Mapping[int, int], is_probe: bool = False) -> _Tracer:
        request = _Request(function, parameters, arguments, groups, limits, origins, bounds, is_probe)
        tracer = _Tracer(request, inherits=True)
        try:
            return tracer.run()
        except PyptoError as error:
            if not tracer.has_inherited:
                raise
            # A name that is first bound inside a loop may just happen to be in use around the `def`.
            try:
                return _Tracer(request, inherits=False).run()
            except PyptoError:
                raise error from error.__cause__

    # A constant is the yardstick: whatever it raises stands, and a run-time number may draw no further warning.
    try:
        best = constant = attempt(frozenset(), {})
    except PyptoError as error:
        static = arguments.as_static()
        if (
            isinstance(cause_of(error), NotStaticError)
            and not parameters.is_annotated
            and static.types != arguments.types
        ):
            return trace(function, parameters, static, groups, limits, changing)
        for name in parameters.absent(arguments) if "NoneType" in str(error) else ():
            error.args = (f"{error}\nThe argument for `{name}` is None. It must be a torch.Tensor wherever it is used",)
        raise
    if constant.reads.volatile.needs_probe or constant.reads.has_changed_an_input:
        probe = functools.partial(attempt, frozenset(), {}, is_probe=True)
        nondeterminism.require_repeatable(
            constant.traced.program,
            lambda: probe().traced.program,
            _roots(function, arguments),
            constant.reads.volatile.found or {constant.at(None): ""},
        )

    def with_proxies(origins: frozenset[Origin]) -> _Tracer | None:
        """It leaves no mark on the program's objects."""
        checkpoint = Checkpoint(_roots(function, arguments))
        try:
            tracer = attempt(origins, {})
            checkpoint.restore()
            if looked_at := tracer.numbers.looked_at:
                return with_proxies(origins - looked_at) if origins - looked_at else constant
            if bounds := tracer.numbers.limits(tracer.traced.program):
                tracer = attempt(origins, bounds)
        except PyptoError:
            return None
        finally:
            checkpoint.restore()
        is_alike = len(tracer.warnings) <= len(constant.warnings) and not tracer.numbers.looked_at
        return tracer if is_alike and not tracer.numbers.decide_sizes(tracer.traced.program) else None

    if changing and (together := with_proxies(frozenset(changing))):
        best = together
    elif len(changing) > 1:
        for origin in changing:
            best = max(
                best, with_proxies(best.numbers.origins | {origin}) or best, key=lambda x: len(x.numbers.origins)
            )
    for warning in constant.warnings:
        warned.by(function).once(*warning)
    return best.traced


def _roots(function: types.FunctionType, arguments: Arguments) -> dict[str, object]:
    return {"kernel": function, "constants": list(arguments.constants.values())}


class _Request(NamedTuple):
    function: types.FunctionType
    parameters: Parameters
    arguments: Arguments
    groups: Mapping[str, Any]
    limits: checker.Limits
    origins: frozenset[Origin]
    bounds: Mapping[int, int]
    is_probe: bool


class _Tracer:
    tensor, callee = staticmethod(Tensor.holding), staticmethod(calls.callee)

    def __init__(self, request: _Request, inherits: bool) -> None:
        self._function, self._parameters, self._arguments, self._groups, self._limits = request[:5]
        self._origins, self._bounds = request.origins, request.bounds
        self._inherits, self.has_inherited = inherits, False
        self._body: types.FunctionType = inspect.unwrap(self._function)
        self._outline = callees.rewritten(self._body, frozenset()).outline
        self.reads = Reads(request.is_probe)
        self.loads = self.reads.loads
        self._results: Results
        self._annotations: list[Tensor] = []
        self._rebound: set[str] = set()  # the parameters whose names have been given a tensor

    def run(self) -> _Tracer:
        for node in self._outline.early_returns if self._parameters.is_annotated else ():
            raise self._misplaced_return(node, "a kernel cannot return before its last statement, except from a loop")
        for node in self._outline.loop_returns if self._parameters.is_annotated and self._outline.returned else ():
            raise self._misplaced_return(node, "a kernel gives its results in its last statement. Use `break` here")
        for each in identical_parts(constant_key(self._arguments.constants)):
            self.reads.track(each)
        roots = _roots(self._function, self._arguments)
        final, (stage, asked) = to_fixed_point(self._function.__name__, self, self._record, roots)
        program, guards = dataclasses.replace(final.program, scalars=tuple(self.numbers.scalars)), self.reads.settle()
        self.warnings = list(final.warnings)
        if self._origins:
            fingerprint(program)  # which looks at any proxy that has found its way into a node
        results, formula = ResultTypes(program, self._parameters.tensors, self._annotations), self.numbers.formula()
        findings = self._findings(program)
        self.traced = Traced(
            program, self._arguments.types, results, guards, stage, findings, asked, formula, self._origins
        )
        return self

    def _record(self, recorder: Recorder) -> tuple[int | None, requests.Requests]:
        self._limits.watch(recorder)
        with options.scope(**self._groups):
            ambient = options.lookup("host.compile_stage")
            for extension in self._parameters.extensions(self._arguments):
                with recorder.locator.at(self.at(None)):
                    note_extension(*extension)
            self.numbers = self.reads.numbers = recorder.numbers = Numbers(self._origins, self._bounds)
            given = self._arguments.given
            proxies = {at: self.numbers.argument(at, value) for at, value in given.items() if at in self._origins}
            tensors = self._symbolic_tensors(recorder)
            args, kwargs = as_given(self._parameters.form, tensors, *self._arguments.replacing(proxies))
            self._annotations = self._return_annotation() if self._outline.returned else []
            self._results = Results(recorder, self._annotations, self._output_names())
            for node in self._outline.loop_returns:
                with recorder.locator.at(self.at(node.lineno)):
                    note_extension("`return` in a kernel's loop", "Put the remaining work under an `if`")
            self._rebound = set()
            with keeping_refusals():
                returned = calls.call(self._function, *args, **kwargs)()
            self._finish(recorder, returned)
            for parameter, tensor in zip(self._parameters.tensors, tensors, strict=True):
                if parameter.name in self._rebound and not tensor.contents.is_used:
                    raise checker.lost_output(parameter.name, self.at(self._outline.rebound[parameter.name]))
            asked = requests.in_force()
            stage: int = options.lookup("host.compile_stage")
        return stage if stage != ambient or "compile_stage" in self._groups["host_options"] else None, asked

    def _symbolic_tensors(self, recorder: Recorder) -> list[Tensor]:
        tensors = []
        for parameter, kind in zip(self._parameters.tensors, self._arguments.types, strict=True):
            memory = add_parameter(recorder, parameter.name, kind)
            for axis, symbol in parameter.symbols.items():
                recorder.scalars.symbols.setdefault(symbol, memory.shape[axis])
            tensors.append(Tensor.holding(memory, kind.format))
            tensors[-1].declared.zero_dim = kind.zero_dim
        return tensors

    def _return_annotation(self) -> list[Tensor]:
        definition = definition_of(self._body)
        return definition.results() if definition and self._parameters.is_annotated else []

    def _output_names(self) -> list[str | None]:
        """For each result, the name that is its output: not a parameter's, nor one that an earlier result has."""
        names, taken = self._outline.returned_names, inspect.signature(self._body).parameters
        if len(names) != len(self._annotations):
            return []
        return [
            name if is_complete(annotation) and name not in (*taken, *names[:number]) else None
            for number, (name, annotation) in enumerate(zip(names, self._annotations, strict=True))
        ]

    def _finish(self, recorder: Recorder, returned: object) -> None:
        where = self.at(self._outline.returned[0].lineno if self._outline.returned else None)
        if returned is None and not self._annotations:
            return
        if not self._parameters.is_annotated:
            values = [each.contents for each in leaves(returned) if isinstance(each, Tensor)]
            held = [each.buffer or each.latest_tile() for each in values if each.buffer not in recorder.parameters]
            recorder.state(Updates).update(filter(None, held))
            if held and not recorder.state(Updates).used_in(recorder.top.nodes).issuperset(held):
                refuse_at(_NOT_RETURNED, where)
            return
        if not self._annotations:  # with no source, only now is it known that the function returns something
            self._annotations = self._return_annotation()
            self._results = Results(recorder, self._annotations, [])
        if not self._annotations:
            raise PyptoGeneralError(SyntaxError(f"{_UNANNOTATED}\n{where.render()}"))
        try:
            with recorder.locator.at(where):
                self._results.finish(map_leaves(known, returned))
        except PyptoError as error:
            error.args = (f"{error}\n{where.render()}",)
            raise

    def entering(self, function: types.FunctionType) -> callees.Entry | None:
        if (definition := definition_of(function)) is None or callees.rewritten(function, frozenset()).code is None:
            self.reads.watch(function)
            return None
        outputs = self._results.named if function is self._body else _helpers_outputs(function, definition)
        watched = self._outline.rebound.keys() if function is self._body else set()

        def assign(name: str, value: object) -> object:
            self._rebound.update([name] if name in watched and isinstance(value, Tensor) else [])
            return self._results.assign(name, value) if function is self._body and name in outputs else value

        def first_values(names: Collection[str]) -> dict[str, Any]:
            from_module = {name for name in names if name not in outputs and name not in definition.shadowed}
            around = {name: function.__globals__.get(name, UNBOUND) for name in from_module} | definition.shadowed
            values = {k: v for k, v in around.items() if k in names and v is not UNBOUND and is_inheritable(v)}
            values = {name: value for name, value in values.items() if self._inherits and name not in outputs}
            self.reads.watch(function, outputs, from_module & values.keys())
            for value in values.values():
                self.reads.track(value)
            self.has_inherited |= bool(values)
            return values | outputs

        return callees.Entry(first_values, frozenset({*outputs, *watched}), assign)

    def at(self, line: int | None) -> Location:
        code = self._body.__code__
        return Location(code.co_filename, line or code.co_firstlineno, code.co_name)

    def _misplaced_return(self, node: ast.Return, message: str) -> PyptoError:
        error = PyptoGeneralError(SyntaxError(f"{message}\n{self.at(node.lineno).render()}"))
        error.node = node
        return error

    def _findings(self, program: ir.Program) -> list[checker.Finding]:
        count, rebound = len(self._parameters.tensors), {x: self._outline.rebound[x] for x in self._rebound}
        sites = {x: (x.name, self.at(rebound[x.name])) for x in program.parameters[:count] if x.name in rebound}
        where = self.at(self._outline.returned[0].lineno if self._outline.returned else None)
        return checker.rebound_outputs(program, sites) + checker.unwritten_results(program, count, where)


def _helpers_outputs(function: types.FunctionType, definition: Definition) -> dict[str, Tensor]:
    """A local for each name that a marked helper returns, and only ever writes into."""
    names = callees.rewritten(function, frozenset()).outline.returned_names
    bound = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    annotations = definition.results() if set(names) - bound else []
    pairs = zip(names, annotations, strict=False)
    return {name: each.copy(name) if is_complete(each) else Tensor() for name, each in pairs if name not in bound}
