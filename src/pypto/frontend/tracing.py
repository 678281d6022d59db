"""Calls a jit kernel's function on symbolic tensors, in each trace that `tracing/retracing.py` asks for."""

from __future__ import annotations

import inspect
import types
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pypto import checker
from pypto.error import PyptoError, PyptoGeneralError, cause_of
from pypto.frontend.call_forms import as_given
from pypto.frontend.parameters import Arguments, ArgumentType, Parameters
from pypto.frontend.results import Results, is_complete, result_types
from pypto.ir import nodes as ir
from pypto.ir.expr import Var, as_expr
from pypto.ir.location import Location
from pypto.language import options
from pypto.language.recording import Recorder, note_extension, warn_now
from pypto.language.tensor.lost_writes import Updates
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.tensor import Tensor
from pypto.runtime.results import ResultTypes
from pypto.tools import requests
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.places import leaves, map_leaves
from pypto.tracing.control_flow.raising import keeping_refusals
from pypto.tracing.control_flow.stale import known, refuse_at
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.definitions import Definition, definition_of, is_inheritable
from pypto.tracing.guards.assumptions import Guards
from pypto.tracing.guards.traced_numbers import Formula, Numbers, Origin
from pypto.tracing.hooks import calls
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.retracing import Assumptions, KernelInfo, trace_until_settled
from pypto.tracing.rewrite import callees
from pypto.tracing.sameness import constant_key, identical_parts

_UNANNOTATED = "a kernel cannot return a value without saying so. Add `-> pypto.Tensor`, or write `out[:] = result`"
_NOT_RETURNED = "a call with pypto.from_torch tensors returns nothing, so this is lost. Write it into one of them"
_EARLY_RETURN = "a kernel cannot return before its last statement, except from a loop"
_RETURN_IN_LOOP = "a kernel gives its results in its last statement. Use `break` here"

_warnings_given: weakref.WeakKeyDictionary[object, dict[Hashable, Location]] = weakref.WeakKeyDictionary()


class Traced(NamedTuple):
    """A kernel's program, and the calls that it is good for."""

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
    """Returns a kernel's program for one call. As many of the `changing` numbers as can be are left to run time."""
    body, static = inspect.unwrap(function), arguments.as_static()
    _refuse_misplaced_returns(body, parameters)
    roots = {"kernel": function, "constants": list(arguments.constants.values())}
    kernel = KernelInfo(function.__name__, _line_in(body, None), roots, {*_warnings_given.get(function, {}).values()})
    has_dynamic_sizes = not parameters.is_annotated and static.types != arguments.types
    assumed = Assumptions(Checkpoint(roots), frozenset(changing), has_dynamic_sizes)

    def make_tracer() -> _Tracer:
        is_made_static = has_dynamic_sizes and not assumed.has_dynamic_sizes
        return _Tracer(function, parameters, static if is_made_static else arguments, groups, limits, assumed)

    try:
        outcome = trace_until_settled(kernel, make_tracer, assumed)
    except PyptoError as error:
        for name in parameters.absent(arguments) if _may_come_of_none(cause_of(error)) else ():
            error.args = (f"{error}\nThe argument for `{name}` is None. It must be a torch.Tensor wherever it is used",)
        raise
    for warning in outcome.trace.warnings:
        warn_once(function, *warning)
    assert outcome.recorded
    return outcome.tracer.traced(*outcome.recorded)


def warn_once(kernel: object, message: str, loc: Location, topic: str | None = None) -> None:
    """Gives a warning unless the kernel has given it before, or has given any on this `topic`."""
    given = _warnings_given.setdefault(kernel, {})
    if (key := topic or (message, loc)) not in given:
        warn_now(message, loc)  # one that is raised as an error comes again
        given[key] = loc


def _may_come_of_none(error: BaseException) -> bool:
    return error.obj is None if isinstance(error, AttributeError) else isinstance(error, TypeError)


def _line_in(function: types.FunctionType, line: int | None) -> Location:
    code = function.__code__
    return Location(code.co_filename, line or code.co_firstlineno, code.co_name)


def _refuse_misplaced_returns(body: types.FunctionType, parameters: Parameters) -> None:
    outline = callees.rewritten(body, frozenset()).outline
    misplaced = [(node, _EARLY_RETURN) for node in outline.early_returns]
    misplaced += [(node, _RETURN_IN_LOOP) for node in outline.loop_returns if outline.returned]
    for node, message in misplaced if parameters.is_annotated else ():
        error = PyptoGeneralError(SyntaxError(f"{message}\n{_line_in(body, node.lineno).render()}"))
        error.node = node
        raise error


class _Tracer:
    """Calls the kernel's function for one trace, and knows which of its names are parameters and results."""

    tensor, callee = staticmethod(Tensor.holding), staticmethod(calls.callee)

    def __init__(
        self,
        function: types.FunctionType,
        parameters: Parameters,
        arguments: Arguments,
        groups: Mapping[str, Any],
        limits: checker.Limits,
        assumed: Assumptions,
    ) -> None:
        self._function, self._parameters, self._arguments, self._groups = function, parameters, arguments, groups
        self._limits, self._own_names = None if assumed.probe else limits, assumed.own_names
        self._body: types.FunctionType = inspect.unwrap(function)
        self._outline = callees.rewritten(self._body, frozenset()).outline
        self._return_line = self._line(self._outline.returned[0].lineno if self._outline.returned else None)
        self.reads, self._changing = assumed.reads, assumed.numbers
        self.loads, self.guard_contents = self.reads.loads, self.reads.use
        self._annotations: list[Tensor] = []
        self._rebound: set[str] = set()  # the parameters whose names have been given a tensor

    def traced(self, program: ir.Program, guards: Guards, formula: Formula) -> Traced:
        results = result_types(program, self._parameters.tensors, self._annotations)
        return Traced(
            program=program,
            types=self._arguments.types,
            results=results,
            guards=guards,
            compile_stage=self._compile_stage,
            findings=self._findings(program),
            requests=self._requests,
            numbers=formula,
            at_run_time=self._changing,
        )

    def record(self, trace: Trace, numbers: Numbers) -> None:
        self._outer_names = trace.liveness.outer_names
        if self._limits:
            self._limits.watch(trace)
        for each in identical_parts(constant_key(self._arguments.constants)):
            self.reads.track(each)
        with options.scope(**self._groups):
            ambient_stage = options.lookup("host.compile_stage")
            self._note_extensions(trace)
            self._call(trace, numbers)
            stage, self._requests = options.lookup("host.compile_stage"), requests.in_force()
        sets_stage = stage != ambient_stage or "compile_stage" in self._groups["host_options"]
        self._compile_stage: int | None = stage if sets_stage else None

    def _note_extensions(self, recorder: Recorder) -> None:
        for extension in self._parameters.extensions(self._arguments):
            with recorder.locator.at(self._line(None)):
                note_extension(*extension)
        for node in self._outline.loop_returns:
            with recorder.locator.at(self._line(node.lineno)):
                note_extension("`return` in a kernel's loop", "Put the remaining work under an `if`")

    def _call(self, recorder: Recorder, numbers: Numbers) -> None:
        proxies = {at: numbers.argument(at, x) for at, x in self._arguments.given.items() if at in self._changing}
        tensors = self._symbolic_tensors(recorder)
        args, kwargs = as_given(self._parameters.form, tensors, *self._arguments.replacing(proxies))
        self._annotations = self._return_annotation() if self._outline.returned else []
        self._results = Results(recorder, self._annotations, self._output_names())
        with keeping_refusals():
            returned = calls.call(self._function, *args, **kwargs)()
        self._finish(recorder, returned)
        for parameter, tensor in zip(self._parameters.tensors, tensors, strict=True):
            if parameter.name in self._rebound and not tensor.contents.is_used:
                raise checker.lost_output(parameter.name, self._line(self._outline.rebound[parameter.name]))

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
        """Returns the name that is each result's output, unless a parameter or an earlier result has that name."""
        names, taken = self._outline.returned_names, inspect.signature(self._body).parameters
        if len(names) != len(self._annotations):
            return []
        return [
            name if is_complete(annotation) and name not in (*taken, *names[:number]) else None
            for number, (name, annotation) in enumerate(zip(names, self._annotations, strict=True))
        ]

    def _finish(self, recorder: Recorder, returned: object) -> None:
        """Stores what the function has returned in the kernel's results."""
        where = self._return_line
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
        """Guards a function that is about to be called. If it is a decorated one, returns how its names begin."""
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
            values = {name: value for name, value in values.items() if name not in (*self._own_names, *outputs)}
            self.reads.watch(function, outputs, from_module & values.keys())
            for value in values.values():
                self.reads.track(value)
            self._outer_names.add(values)
            return values | outputs

        return callees.Entry(first_values, frozenset({*outputs, *watched}), assign)

    def _line(self, line: int | None) -> Location:
        return _line_in(self._body, line)

    def _findings(self, program: ir.Program) -> list[checker.Finding]:
        count, rebound = len(self._parameters.tensors), {x: self._outline.rebound[x] for x in self._rebound}
        sites = {x: (x.name, self._line(rebound[x.name])) for x in program.parameters[:count] if x.name in rebound}
        return checker.rebound_outputs(program, sites) + checker.unwritten_results(program, count, self._return_line)


def _helpers_outputs(function: types.FunctionType, definition: Definition) -> dict[str, Tensor]:
    """Returns a local for each name that a marked helper returns, and only ever writes into."""
    names = callees.rewritten(function, frozenset()).outline.returned_names
    bound = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    annotations = definition.results() if set(names) - bound else []
    pairs = zip(names, annotations, strict=False)
    return {name: each.copy(name) if is_complete(each) else Tensor() for name, each in pairs if name not in bound}
