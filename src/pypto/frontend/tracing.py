"""Calls a jit kernel's function on symbolic tensors, in each trace that `tracing/retracing.py` asks for."""

from __future__ import annotations

import contextlib
import inspect
import types
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pypto import checker, forks
from pypto.error import CheckError, PyptoError, PyptoGeneralError, cause_of, runtime_error
from pypto.frontend import trees
from pypto.frontend.call_forms import as_given, constants_by_position
from pypto.frontend.outputs import Outputs, Patterns, left_tensors
from pypto.frontend.parameters import Arguments, ArgumentType, Parameters, hidden_type
from pypto.frontend.results import Results, is_complete, result_types
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, as_expr
from pypto.ir.location import Location
from pypto.language import hidden, options, recording
from pypto.language.dynamic_sizes import size_variable
from pypto.language.recording import Recorder, note_extension, warn_now
from pypto.language.tensor.declaration import Placement
from pypto.language.tensor.lost_writes import Updates
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.autocast import Autocasting, AutocastMode
from pypto.language.torch_spellings.random import Draws
from pypto.runtime import torch_internals
from pypto.runtime.results import ResultTypes
from pypto.tools import requests
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.places import leaves, map_leaves
from pypto.tracing.control_flow.raising import is_programs_own, keeping_refusals, record_raise
from pypto.tracing.control_flow.stale import refuse_at
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.definitions import Definition, definition_of, is_inheritable
from pypto.tracing.guards.guard import Guards
from pypto.tracing.guards.hidden_arguments import HiddenArgument, key_of
from pypto.tracing.guards.sizes import SizeConditions
from pypto.tracing.guards.traced_numbers import Formula, Numbers, Origin
from pypto.tracing.hooks import calls
from pypto.tracing.hooks.torch_tensors import TorchTensors
from pypto.tracing.hooks.uses import present
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.retracing import Assumptions, KernelInfo, trace_until_settled
from pypto.tracing.rewrite import callees, source
from pypto.tracing.sameness import constant_key, identical_parts

if TYPE_CHECKING:
    from pypto.tools.evaluation import EagerCall

_UNANNOTATED = "a kernel cannot return a value without saying so. Add `-> pypto.Tensor`, or write `out[:] = result`"
_NOT_RETURNED = "a call with pypto.from_torch tensors returns nothing, so this is lost. Write it into one of them"
_NO_SOURCE = "has no source, so its modules run as plain Python. Define it in a file, or use pypto.jit(module)"
_COPIED = "an argument that holds tensors is copied for it. Write into the tensors, or return the new ones"

_warnings_given: weakref.WeakKeyDictionary[object, dict[Hashable, Location]] = weakref.WeakKeyDictionary()


class Traced(NamedTuple):
    """A kernel's program, and the calls that it is good for."""

    program: ir.Program
    types: tuple[
        ArgumentType, ...
    ]  # the arguments', with static sizes if the kernel needs those; then the hidden ones'
    hidden: Sequence[HiddenArgument]
    hidden_key: Hashable
    outputs: Outputs | None
    results: ResultTypes
    guards: Guards
    compile_stage: int | None  # if the kernel sets one of its own
    findings: list[checker.Finding]
    requests: requests.Requests
    numbers: Formula
    sizes: SizeConditions
    autocast: AutocastMode  # that of the call
    depends_on_autocast: bool
    at_run_time: frozenset[Origin]  # the numbers that it is good for any value of
    evaluation: EagerCall | None  # of an eager call, which is the only one that the program is good for


def add_parameter(recorder: Recorder, name: str, kind: ArgumentType, traced: Sequence[int] | None = None) -> Memory:
    """Adds a parameter. The kernel can compute on its dynamic axes whole if their `traced` sizes are given."""
    extents = []
    for axis, size in enumerate(kind.shape):
        label, place = f"{name}_dim{axis}", (len(recorder.parameters), axis)
        if size is not None:
            extents.append(as_expr(size))
        else:
            extents.append(recorder.sizes.extent(place, label, traced[axis]) if traced else size_variable(label).expr)
        for var in extents[-1].vars:
            recorder.scalars.declare(var)
    recorder.parameters.append(ir.Buffer(name, kind.dtype, tuple(extents), is_external=True))
    return Memory(name, recorder, recorder.parameters[-1].ref, recorder.top)


def _symbolic(recorder: Recorder, name: str, kind: ArgumentType, traced: Sequence[int] | None = None) -> Tensor:
    tensor = Tensor.holding(add_parameter(recorder, name, kind, traced), kind.format)
    tensor.declared.zero_dim = kind.zero_dim
    return tensor


def trace(
    function: types.FunctionType,
    parameters: Parameters,
    arguments: Arguments,
    groups: Mapping[str, Any],
    limits: checker.Limits,
    changing: Sequence[Origin] = (),
    is_eager: bool = False,
) -> Traced:
    """Returns a kernel's program for one call. As many of the `changing` numbers as can be are left to run time."""
    body, static = inspect.unwrap(function), arguments.as_static()
    roots = {"": function, **arguments.constants}
    kernel = KernelInfo(function.__name__, _line_in(body, None), roots, {*_warnings_given.get(function, {}).values()})
    has_dynamic_sizes = not parameters.is_annotated and static.types != arguments.types
    assumed = Assumptions(start := Checkpoint(roots), frozenset(changing), has_dynamic_sizes, is_eager)

    def make_tracer() -> _Tracer:
        is_made_static = has_dynamic_sizes and not assumed.has_dynamic_sizes
        return _Tracer(function, parameters, static if is_made_static else arguments, groups, limits, assumed)

    try:
        outcome = trace_until_settled(kernel, make_tracer, assumed)
    except PyptoError as error:
        for name in parameters.absent(arguments) if _may_come_of_none(cause_of(error)) else ():
            error.args = (f"{error}\nThe argument for `{name}` is None. It must be a torch.Tensor wherever it is used",)
        has_module = any(isinstance(each, torch.nn.Module) for each in start.objects.values())
        if has_module and callees.rewritten(body, frozenset()).code is None:
            error.args = (f"{error}\n`{kernel.name}` {_NO_SOURCE}",)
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


def _refuse_if_lost(recorder: Recorder, returned: object) -> None:
    """Refuses a value that a call with `from_torch` tensors returns, unless it has also been stored."""
    values = [each.contents for each in leaves(returned) if isinstance(each, Tensor)]
    held = [each.buffer or each.latest_tile() for each in values if each.buffer not in recorder.parameters]
    recorder.state(Updates).update(filter(None, held))
    if held and not recorder.is_one_path and not recorder.state(Updates).used_in(recorder.top.nodes).issuperset(held):
        runtime_error(_NOT_RETURNED)


def _evaluation_of(trace: Trace) -> EagerCall:
    with forks.importing:
        from pypto.tools.evaluation import EagerCall  # with the interpreter, which most programs never load

    return EagerCall(trace)


@contextlib.contextmanager
def _raising_as_compiled(trace: Trace) -> Iterator[None]:
    """Makes a `CheckError` of an eager kernel's `raise` that may have depended on run-time values."""
    try:
        yield
    except Exception as error:
        if trace.is_one_path and is_programs_own(error):
            try:
                record_raise(trace, error, unless=ZERO)
            except CheckError as check:
                raise check.with_traceback(error.__traceback__) from None
        raise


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
        self._outline, self._definition = callees.rewritten(self._body, frozenset()).outline, parameters.definition
        self._return_line = self._line(self._outline.returned[0].lineno if self._outline.returned else None)
        self.reads, self._changing, self._assumed = assumed.reads, assumed.numbers, assumed
        self.loads, self.guard_contents = self.reads.loads, self.reads.use
        self._hidden_types: list[ArgumentType] = []
        self._outputs: Outputs | None = None
        self._rebound: set[str] = set()  # the parameters whose names have been given a tensor

    def traced(
        self, program: ir.Program, guards: Guards, formula: Formula, hidden: list[HiddenArgument], sizes: SizeConditions
    ) -> Traced:
        results = result_types(program, self._parameters.tensors, self._results.annotations, self._results.without_axes)
        results.outputs = self._outputs.deliver if self._outputs else None
        return Traced(
            program=program,
            types=(*self._arguments.types, *self._hidden_types),
            hidden=hidden,
            hidden_key=key_of(hidden),
            outputs=self._outputs,
            results=results,
            guards=guards,
            compile_stage=self._compile_stage,
            findings=[] if self._evaluation else self._findings(program),
            requests=self._requests,
            numbers=formula,
            sizes=sizes,
            autocast=self._arguments.autocast,
            depends_on_autocast=self._autocasting.matters,
            at_run_time=self._changing,
            evaluation=self._evaluation,
        )

    def record(self, trace: Trace, numbers: Numbers) -> None:
        self._outer_names = trace.liveness.outer_names
        trace.state(Placement).device, self._autocasting = self._arguments.device, trace.state(Autocasting)
        trace.state(Draws).is_fixed = self.reads.nondeterminism.draws_once
        trace.evaluator = self._evaluation = _evaluation_of(trace) if self._assumed.is_eager else None
        if self._limits:
            self._limits.watch(trace, self._definition.new_ir)
        for name, value in self._arguments.constants.items():
            self.reads.track(*identical_parts(constant_key(value)))
            self.reads.name(value, name)
        self._tensors = trace.state(hidden.Supply).supplier = TorchTensors(
            self.reads, self._hide, self._assumed.written
        )
        with options.scope(**self._groups):
            ambient_stage = options.lookup("host.compile_stage")
            self._note_extensions(trace)
            try:
                self._call(trace, numbers)
            except Exception:  # a model must still run outside the kernel
                for change in left_tensors(trace, self._assumed.start):
                    self._assumed.start.undo(change, keeps_logs=False)
                raise
            finally:
                if self._evaluation:
                    self._evaluation.take_back()
            stage, self._requests = options.lookup("host.compile_stage"), requests.in_force()
        sets_stage = stage != ambient_stage or "compile_stage" in self._groups["host_options"]
        self._compile_stage: int | None = stage if sets_stage else None

    def _note_extensions(self, recorder: Recorder) -> None:
        with recorder.locator.at(self._line(None)):
            for extension in self._parameters.extensions(self._arguments):
                note_extension(*extension)

    def _hide(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Adds a parameter for a hidden argument."""
        note_extension("hidden_argument")
        self._hidden_types.append(kind := hidden_type(dtype, shape))
        return _symbolic(recording.current(), name, kind)

    def _call(self, recorder: Trace, numbers: Numbers) -> None:
        proxies = {at: numbers.argument(at, x) for at, x in self._arguments.given.items() if at in self._changing}
        tensors = self._symbolic_tensors(recorder)
        args, kwargs = as_given(self._parameters.form, tensors, *self._arguments.replacing(proxies))
        annotations = self._definition.results() if self._outline.returned and self._parameters.is_annotated else []
        self._results = Results(recorder, annotations, self._output_names(annotations))
        hidden.as_operand([*self.reads.operands.values()])  # so that each is older than any loop that carries it
        given = self._trees_in(args, kwargs)
        with _raising_as_compiled(recorder), keeping_refusals(), torch_internals.with_overrides(), self._tensors:
            returned = calls.call(self._function, *args, **kwargs)()
        for change in given.mutations():
            refuse_at(f"the kernel changes `{change.text}`, and {_COPIED}", self._line(None))
        try:
            with recorder.locator.at(self._return_line):
                self._finish(recorder, returned)
        except PyptoError as error:
            error.args = (f"{error}\n{self._return_line.render()}",)
            raise
        for parameter, tensor in zip(self._parameters.tensors, tensors, strict=True):
            if parameter.name in self._rebound and not (tensor.contents.is_used or recorder.is_one_path):
                raise checker.lost_output(parameter.name, self._line(self._outline.rebound[parameter.name]))

    def _trees_in(self, args: list[Any], kwargs: dict[str, Any]) -> Checkpoint:
        """Returns a checkpoint of the arguments that hold tensors. They are copies, so a change would be lost."""
        given = constants_by_position(args, kwargs)
        positions = {place[0] for place, _ in self._parameters.form if isinstance(place, tuple)}
        roots = {self._parameters.name_at(position): given[position] for position in positions}
        start = self._assumed.start
        return Checkpoint(roots, frozenset(start.names), set(map(id, start.objects.values())))

    def _symbolic_tensors(self, recorder: Recorder) -> list[Tensor]:
        tensors = []
        arguments = self._arguments
        for parameter, kind, shape in zip(self._parameters.tensors, arguments.types, arguments.shapes, strict=True):
            tensors.append(_symbolic(recorder, parameter.name, kind, shape))
            for axis, symbol in parameter.symbols.items():
                recorder.scalars.symbols.setdefault(symbol, recorder.parameters[-1].shape[axis])
            if recorder.evaluator:
                recorder.evaluator.bind(recorder.parameters[-1], arguments.tensors[len(tensors) - 1])
        return tensors

    def _output_names(self, annotations: Sequence[Tensor]) -> list[str | None]:
        """Returns the name that is each result's output, unless a parameter or an earlier result has that name."""
        names, taken = self._outline.returned_names, inspect.signature(self._body).parameters
        if len(names) != len(annotations):
            return []
        return [
            name if is_complete(annotation) and name not in (*taken, *names[:number]) else None
            for number, (name, annotation) in enumerate(zip(names, annotations, strict=True))
        ]

    def _finish(self, trace: Trace, returned: object) -> None:
        """Stores in the results what the function has returned, and the tensors that it has left in objects."""
        definition, patterns = self._definition, Patterns(trace, self._assumed.start)
        if not self._parameters.is_annotated:
            _refuse_if_lost(trace, returned)
            returned = None
        elif returned is not None and not definition.returns:
            raise PyptoGeneralError(SyntaxError(_UNANNOTATED))
        elif returned is not None and not self._results.annotations:  # only now is it known that there are any
            self._results = Results(trace, definition.results(), [])
        if count := len(self._results.annotations):
            values = self._results.annotated_values(map_leaves(present, present(returned)))
            patterns.values += [(None, each) for each in values]
            pattern = (tuple, tuple(((n,), n) for n in range(count))) if count > 1 else 0
        else:
            pattern = patterns.of(returned, ())
        stores = patterns.stores()
        if stores or (returned is not None and not count):
            note_extension("containers")
            self._outputs = Outputs(pattern, stores)
        more = [Tensor() if path is None else definition.part("return", path) for path, _ in patterns.values[count:]]
        names = {n: trees.text_of("result", path) for n, (path, _) in enumerate(patterns.values) if path}
        written = self._outline.returned_names  # which stand for tensors, unless one is a container
        items = returned if isinstance(returned, tuple) else [returned]
        if len(written) == len(patterns.values) and all(isinstance(each, Tensor) for each in items):
            taken = inspect.signature(self._body).parameters
            names |= {n: name for n, name in enumerate(written) if name not in (*taken, *written[:n])}
        self._results.finish([value for _, value in patterns.values], more, names)

    def entering(self, function: types.FunctionType) -> callees.Entry | None:
        """Guards a function that is about to be called. If it is a decorated one, returns how its names begin."""
        if self._limits and self._limits.has_target and (tree := source.find(function.__code__, function.__globals__)):
            self._limits.syntax.read(tree, _line_in(function, None), is_kernel=function is self._body)
            if function is not self._body and definition_of(function):
                note_extension("decorated_helper", function.__name__)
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
        first = count + len(self._hidden_types)
        return checker.rebound_outputs(program, sites) + checker.unwritten_results(program, first, self._return_line)


def _helpers_outputs(function: types.FunctionType, definition: Definition) -> dict[str, Tensor]:
    """Returns a local for each name that a marked helper returns, and only ever writes into."""
    names = callees.rewritten(function, frozenset()).outline.returned_names
    bound = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    annotations = definition.results() if set(names) - bound else []
    pairs = zip(names, annotations, strict=False)
    return {name: each.copy(name) if is_complete(each) else Tensor() for name, each in pairs if name not in bound}
