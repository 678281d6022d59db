"""Warm calls. A *launcher* is a generated function which tests that a call is like an earlier one, and launches it.

For `kernel(x, out)`, with a dynamic first axis, it is in essence:

    t0, t1 = args
    if not (found := read_like_x(t0)): return NotImplemented
    p0, e0, s0 = found  # the address, the end and the shape; a view also has strides, `z0`
    ...                 # the same for t1; then constants, guards, settings, torch's modes and autograd
    if not (e0 <= p1 or e1 <= p0): return NotImplemented
    mark_written((t1,))
    if status := executable(p0, p1, s0[0], s1[0]): fail(status)

A launcher raises nothing of its own. It leaves each doubtful call to the slow path, which has the error messages.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import keyword
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypto.frontend import trees
from pypto.frontend.call_forms import CallForm, Position, as_given, constants_by_position, has_tensors_first
from pypto.frontend.parameters import Arguments, ArgumentType
from pypto.frontend.tracing import Traced
from pypto.ir import views
from pypto.ir.aliasing import AliasPattern
from pypto.ir.expr import Var
from pypto.language import options
from pypto.language.options import stack
from pypto.runtime import dtypes, launches, tensor_readers, torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.launches import Given, Launch
from pypto.runtime.results import SIZE_FUNCTIONS, ResultTypes, as_tuple
from pypto.runtime.routing import BACKEND_VARIABLE
from pypto.runtime.torch_tensors import is_nz
from pypto.tracing.generated import Source
from pypto.tracing.guards.guard import Guard, Guards
from pypto.tracing.guards.hidden_arguments import FETCHED, are_distinct, through
from pypto.tracing.guards.reads import is_empty
from pypto.tracing.guards.traced_numbers import NO_NUMBERS
from pypto.tracing.guards.watches import FetchMemo, Watch
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.sameness import Identical, constant_key

# Takes the call's positional and keyword arguments, and what a torch graph gives it. Returns what the call
# returns, or NotImplemented if it did not run the kernel.
Launcher = Callable[[tuple[Any, ...], dict[str, Any], Given], Any]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
_MAX_RECENT = 8  # launchers that a call tries
_MANY_WEIGHTS = 8
_MAX_PAIRS = 4096  # of arguments that a launcher tests for overlap one by one. Past that it sorts them


def refuse(*_: object) -> Any:
    """Refuses every call. It is the launcher of a kernel that has had none yet."""
    return NotImplemented


def ahead_of(earlier: Launcher, latest: Launcher) -> Launcher:
    """Returns a launcher that tries `latest`, and then the last few before it.

    One kernel may serve several kinds of call in turn, such as the weights of a model.
    """
    recent = dict.fromkeys([latest, *getattr(earlier, "parts", [earlier])])
    parts = [each for each in recent if each is not refuse][:_MAX_RECENT]

    def in_turn(args: tuple[Any, ...], kwargs: dict[str, Any], given: Given) -> Any:
        for launcher in parts:
            if (result := launcher(args, kwargs, given)) is not NotImplemented:
                return result
        return NotImplemented

    vars(in_turn)["parts"] = parts  # an object with `__call__` would cost as much again as a launcher that refuses
    return in_turn if len(parts) > 1 else next(iter(parts), refuse)


def held_back(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch | None:
    """Returns what a call would launch if autograd did not matter, or None if it is not warm. Nothing is run."""
    with launches.Intercepted(held := _Holder()):
        launcher(args, kwargs, None)
    return held.launch


class _Holder:
    """The hook that keeps a launch, and does not run it."""

    launch: Launch | None = None

    def __call__(self, launch: Launch) -> None:
        self.launch = launch


def outputs_of(launch: Launch, returned: Any) -> Any:
    """Returns what the user's call returns, from what its launch did."""
    outputs = launch.kernel.results.outputs
    return outputs(as_tuple(returned)) if outputs else returned


def _submit(launch: Launch, given: Given) -> Any:
    returned = launch.submit()
    return returned if given or isinstance(launches.thread.hook, _Holder) else outputs_of(launch, returned)


def make_launchers(
    model: Launch, call: Arguments, form: CallForm, traced: Traced, guards: Sequence[Guards]
) -> tuple[Launcher, Launcher]:
    """Returns launchers for calls like the one that made `model`: with their tensors first, and as they were given."""
    if not call.tensors:
        return refuse, refuse
    source, samples = Source(), list(_samples(model, traced.types))
    constants = {position: f"c{number}" for number, position in enumerate(call.given)}
    # The tensors come first where they can, since they are what most often tells one variant's call from another's.
    unread = _require_natively(source, samples[: len(form)])
    outer = {each: f"t{number}" for number, each in enumerate(form) if not isinstance(each[0], tuple)}
    args, kwargs = call.replacing(constants)
    as_named = as_given(tuple(outer), [*outer.values()], args, kwargs)
    roots = {place[0]: constants_by_position(*as_named)[place[0]] for place, _ in form if isinstance(place, tuple)}
    _require_constants(source, call, constants, traced.numbers.positions, roots.values())
    for each in guards:
        _require_guards(source, each)
    _require_settings(source)
    _require_no_capture(source)
    fetched = [sample for sample, each in zip(samples[len(form) :], traced.hidden, strict=True) if each.reads]
    with _unless_recalled(source, traced, fetched):
        _fetch_hidden(source, traced, samples[len(form) :])
        unread += _require_natively(source, fetched)
    _require_in_python(source, unread)
    _require_sizes(source, traced)
    _require_no_gradient(source, model.kernel, [*samples[: len(form)], *fetched])
    if has_numbers := traced.numbers is not NO_NUMBERS:
        inputs = ", ".join(constants[position] for position in traced.numbers.positions)
        source.require(f"(numbers := {source.name(traced.numbers.evaluate)}({inputs})) is not None")
    _make_hidden(source, traced, samples[len(form) :])
    _require_overlaps(source, model.kernel, model.pattern[: len(samples)], model.tensors)
    _bind_and_run(source, model, traced.types, ["*numbers"] if has_numbers else [])
    first = _taking(source, [*(f"t{number}" for number in range(len(form))), *args], kwargs)
    _take_trees_apart(source, form, roots, {constants[position]: x for position, x in call.given.items()})
    return first, first if has_tensors_first(form) else _taking(source, *as_named)


def _taking(body: Source, args: Sequence[str], kwargs: dict[str, str]) -> Launcher:
    """Returns a launcher that binds these names to the arguments, and goes on with `body`."""
    source = Source()
    source.namespace = dict(body.namespace)
    source.require(f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
    source.lines += ["".join(f"{name}, " for name in args) + "= args"] if args else []
    with source.refusing_on(KeyError) if kwargs else contextlib.nullcontext():
        source.lines += [f"{name} = kwargs[{source.name(key)}]" for key, name in kwargs.items()]
    source.lines += body.lines
    return source.function(["args", "kwargs", "given"])


def _take_trees_apart(source: Source, form: CallForm, roots: dict[Position, str], rests: dict[str, Any]) -> None:
    """Writes out `tensors_first` for the arguments that are trees, ahead of the other lines. It left `rests`."""
    tensors = {place: f"t{number}" for number, (place, _) in enumerate(form) if isinstance(place, tuple)}
    inner = {place[:length] for place in tensors for length in range(1, len(place))}
    later, source.lines = source.lines, []
    pending: list[tuple[str, Any, tuple[Any, ...]]] = [(name, rests[name], (at,)) for at, name in roots.items()]
    for name, rest, place in pending:  # a recursive closure would be a cycle, and keep the executable loaded
        parts = trees.parts_of(rest)
        names = [tensors.get((*place, step), f"{name}_{number}") for number, step in enumerate(parts)]
        if type(rest) in (list, tuple):
            source.require(f"type({name}) is {type(rest).__name__}", f"len({name}) == {len(parts)}")
            source.lines.append(f"{', '.join(names)}, = {name}")
        else:
            source.require(f"{source.name(trees.kind_of)}({name}) is {source.name(type(rest))}")
            source.require(f"[*({name} := {source.name(trees.parts_of)}({name}))] == {source.name([*parts])}")
            source.lines.append(f"{', '.join(names)}, = {name}.values()")
        for (step, part), each in zip(parts.items(), names, strict=True):
            if (*place, step) in inner:
                pending.append((each, part, (*place, step)))
            elif (*place, step) not in tensors:
                _require_constant(source, each, part)
    source.lines += [f"{name} = {source.name(rests[name])}" for name in roots.values()]
    source.lines += later


@contextlib.contextmanager
def _unless_recalled(source: Source, traced: Traced, fetched: Sequence[_Sample]) -> Iterator[None]:
    """Has a call skip the lines that fetch and read a model's weights, if none has changed since they last ran."""
    are_read = (x.tensor.is_cpu and tensor_readers.reader(x.tensor, x.shape, x.strides) for x in fetched)
    if len(fetched) < _MANY_WEIGHTS or not all(are_read):
        yield
        return
    memo = source.name(FetchMemo([each.reads for each in traced.hidden if each.reads]))
    tensors = "".join(f"t{each.number}, " for each in fetched)
    places = "".join(f"{name}{each.number}, " for each in fetched for name in ("pesz" if each.strides else "pe"))
    source.lines += [f"if not given and (found := {memo}.recall(None)): {tensors}{places}= found", "else:"]
    with source.indented():
        yield
        source.lines.append(f"if not given: {memo}.remember(({tensors}), {places})")


def _fetch_hidden(source: Source, traced: Traced, samples: Sequence[_Sample]) -> None:
    """Writes the lines that read the hidden arguments, or take them from a graph."""
    if not samples:
        source.require("(given is None or not given.key)")
        return
    source.lines.append("if given:")
    with source.indented():
        source.require(f"given.key == {source.name(traced.hidden_key)}")
        source.lines.append(f"{''.join(f't{each.number}, ' for each in samples)}= given.hidden")
    fetched = [(sample, each.reads) for sample, each in zip(samples, traced.hidden, strict=True) if each.reads]
    source.lines += ["else:"] if fetched else []
    with source.indented(), source.refusing_on(Exception) if fetched else contextlib.nullcontext():
        for sample, (first, *others) in fetched:
            source.lines.append(f"t{sample.number} = {_guarded_read(source, first, sample.tensor)}")
            source.require(*(f"t{sample.number} is {_guarded_read(source, x, sample.tensor)}" for x in others))
        if len(fetched) > 1:
            source.require(f"{source.name(are_distinct)}({', '.join(f't{each.number}' for each, _ in fetched)})")


def _make_hidden(source: Source, traced: Traced, samples: Sequence[_Sample]) -> None:
    """Writes the lines that make the other hidden arguments. They come late, since a refusal would waste a draw."""
    for sample, each in zip(samples, traced.hidden, strict=True):
        if each.make:
            source.lines.append(
                f"if not given: t{sample.number} = {source.name(each.make)}({source.name(sample.tensor.device)})"
            )
            _require_in_python(source, _require_natively(source, [sample]))


def _bind_and_run(source: Source, model: Launch, types: Sequence[ArgumentType], numbers: Sequence[str]) -> None:
    """Writes out `launches.bind` and `Launch.submit`. A launch that a hook or a profiler watches takes the real one."""
    kernel, signature, given = model.kernel, model.kernel.signature, range(len(types))
    shapes = [_extents(number, kind) for number, kind in enumerate(types)]
    results = _provide_results(source, kernel.results, signature.sizes_for(shapes), model.tensors[0].device)
    pointers = [*(f"p{number}" for number in given), *(f"{result}.data_ptr()" for result in results)]
    strides = [f"*z{number}" for number in given if model.pattern[number].strides]
    arguments = ", ".join(signature.arguments(pointers, shapes, numbers, strides))
    tensors = [f"t{number}" for number in given]
    is_watched = f"{source.name(launches.thread)}.hook or {_attribute(source, *torch_internals.IS_PROFILING)}"
    launch = source.name(functools.partial(Launch, kernel, model.executable, model.pattern))
    launch = f"{launch}([{', '.join(tensors + results)}], [{arguments}])"
    submitted = f"{source.name(_submit)}({launch}, given)" if kernel.results.outputs else f"{launch}.submit()"
    source.lines.append(f"if {is_watched}: return {submitted}")
    if written := "".join(f"{tensor}, " for tensor in itertools.compress(tensors, signature.written)):
        source.lines.append(f"{source.name(torch_internals.mark_written)}(({written}))")
    source.lines.append(
        f"if status := {source.name(model.executable)}({arguments}): {source.name(kernel.fail)}(status)"
    )
    if kernel.results.outputs:
        source.lines.append(f"if not given: return {source.name(kernel.results.outputs)}([{', '.join(results)}])")
    source.lines.append(f"return {', '.join(results)}")


def _extents(number: int, kind: ArgumentType) -> list[str]:
    """Writes out `dtypes.extents_of`."""
    *leading, last = (f"s{number}[{axis}]" for axis in range(len(kind.shape)))
    return [*leading, f"({last} * 2)" if kind.dtype in dtypes.PAIRED else last]


def _provide_results(source: Source, results: ResultTypes, sizes: dict[Var, str], device: torch.device) -> list[str]:
    """Writes the lines that allocate the results, or test those given. Returns their names."""
    names = [f"r{number}" for number in range(results.count)]
    if not names:
        source.require("not (given and given.results)")
        return names
    for axes in results.named_axes.values():
        source.require(*(f"s{a}[{i}] == s{b}[{j}]" for (a, i), (b, j) in itertools.pairwise(axes)))
    source.namespace |= SIZE_FUNCTIONS  # an extent prints as calls of these
    shapes = ("".join(f"{extent.show(sizes.__getitem__)}, " for extent in shape) for shape in results.extents)
    source.lines.append(f"shapes = {''.join(f'({shape}), ' for shape in shapes)}")
    source.require(f"(not (there := given and given.results) or {source.name(results.describe)}(there, shapes))")
    allocated = f"{source.name(results.allocate)}(shapes, {source.name(device)})"
    source.lines.append(f"{', '.join(names)}, = there or {allocated}")
    source.require(f"type(r0) is {source.name(torch.Tensor)}")  # under one of torch's modes, it may have no memory
    return names


# What a call must share with the model, other than its tensors


def _require_constants(
    source: Source,
    call: Arguments,
    names: dict[Position, str],
    at_run_time: Collection[Position],
    rests: Collection[str],
) -> None:
    given = call.given
    tested = {names[position]: value for position, value in given.items() if position not in at_run_time}
    # A default is not in the call, but may be mutated all the same.
    defaults = (x for x in call.constants.values() if not any(x is value for value in given.values()))
    tested |= {source.name(x): x for x in defaults if not isinstance(x, int | float | str | None)}
    for read, value in tested.items():
        _require_constant(source, read, value, is_tree=read in rests)


def _require_constant(source: Source, read: str, value: object, is_tree: bool = False) -> None:
    """What is left of a tree is the launcher's own object if it has just tested the leaves itself."""
    is_fixed = is_tree or isinstance(value, int | float | str | None) or isinstance(constant_key(value), Identical)
    shortcut = f"{read} is {source.name(value)} or " if is_fixed else ""
    source.require(f"({shortcut}{source.name(constant_key)}({read}) == {source.name(constant_key(value))})")


def _require_guards(source: Source, guards: Guards) -> None:
    """Writes the guards out as tests of identity, which cost far less. If one fails, `hold` may find an equal value."""
    watch = Watch(guard for guard in guards if guard.how != FETCHED)
    source.require(*[f"{source.name(watch.holds)}()"] * (not watch.is_empty))
    tests = [_as_test(source, guard) for guard in watch.others]
    source.lines += [f"try: holds = {' and '.join(tests) or True}", "except Exception: holds = False"]
    source.require(f"(holds or {source.name(Guards(watch.others).hold)}())")


def _as_test(source: Source, guard: Guard) -> str:
    if isinstance(read := guard.read, functools.partial) and read.func is is_empty:
        return f"not {source.name(read.args[0])}[{read.args[1]!r}]"
    return f"{_guarded_read(source, guard.read, guard.value)} is {source.name(guard.value)}"


def _guarded_read(source: Source, read: Callable[[], object], value: object) -> str:
    if isinstance(read, functools.partial) and value is not UNBOUND:
        function, owner, key = read.func, *(*read.args, "", "")[:2]
        if function is getattr and _IDENTIFIER.fullmatch(key) and not keyword.iskeyword(key):
            return _attribute(source, owner, key)
        if function is operator.getitem or (function is dict.get and type(owner) is dict):
            return f"{source.name(owner)}[{source.name(key)}]"
        if function is functools.reduce and owner is operator.getitem:
            return source.name(read.args[2]) + "".join(f"[{source.name(each)}]" for each in key)
        if function is through and key is operator.getitem:
            return f"{_guarded_read(source, read.args[0], value)}[{source.name(read.args[2])}]"
        if function is type:
            return f"type({source.name(owner)})"
    return f"{source.name(read)}()"


def _attribute(source: Source, owner: object, name: str) -> str:
    return f"{source.name(owner)}.{name}"


def _require_sizes(source: Source, traced: Traced) -> None:
    sizes = traced.sizes.sizes_for([_extents(number, kind) for number, kind in enumerate(traced.types)])
    source.namespace |= SIZE_FUNCTIONS
    for condition in traced.sizes.conditions:
        source.require(f"({condition.show(sizes.__getitem__)})")


def _require_settings(source: Source) -> None:
    stage = "host.compile_stage"
    is_same = f"{source.name(options.lookup)}({stage!r}) == {options.lookup(stage)}"
    source.require(f"({stage!r} not in {source.name(stack.ever_set)} or {is_same})")
    # `os.environ.get` raises and catches an error for an absent name, which would be a tenth of a warm call.
    get, key = vars(os.environ)["_data"].get, os.environ.encodekey(BACKEND_VARIABLE)
    source.require(f"{source.name(get)}({source.name(key)}) == {source.name(get(key))}")


def _require_no_capture(source: Source) -> None:
    """Writes out `torch_internals.needs_dispatcher`."""
    source.require(*(f"not {source.name(is_on)}()" for is_on in torch_internals.MODE_TESTS))
    has_mode, is_pre_dispatch = map(source.name, (torch_internals.has_function_mode, torch_internals.is_pre_dispatch))
    source.require(f"not ({has_mode}() and {is_pre_dispatch}())")


def _require_no_gradient(source: Source, kernel: Kernel, samples: Sequence[_Sample]) -> None:
    """Refuses the calls that autograd may have to hear of."""
    signature = kernel.signature
    used = (each.number for each in samples if each.is_written or signature.read[each.number])
    any_requires_grad = " or ".join(f"t{number}.requires_grad" for number in used) or "False"
    is_tracked = f"{source.name(torch.is_grad_enabled)}() and ({any_requires_grad})"
    source.require(f"(not ({is_tracked}) or {source.name(launches.thread)}.ignores_autograd)")
    source.require(f"{_attribute(source, *torch_internals.DUAL_LEVEL)} < 0")


# Tensors


class _Sample(NamedTuple):
    """An argument of the call that a launcher is made from, and what later ones must have in common with it."""

    number: int
    tensor: torch.Tensor
    shape: Sequence[int | None]  # None for a dynamic axis
    strides: views.KnownStrides
    is_written: bool


def _samples(model: Launch, types: Sequence[ArgumentType]) -> Iterator[_Sample]:
    for number, (tensor, kind) in enumerate(zip(model.tensors, types, strict=False)):
        pairs = zip(tensor.shape or (1,), kind.shape, strict=True)
        shape = [None if static is None else size for size, static in pairs]
        shape = shape if None in shape else [*tensor.shape]
        yield _Sample(number, tensor, shape, model.pattern[number].strides, model.kernel.signature.written[number])


def _require_natively(source: Source, samples: Iterable[_Sample]) -> list[_Sample]:
    """Tests the tensors that have a native reader, and returns the others. None of torch's modes sees a reader."""
    unread = []
    for sample in samples:
        n, tensor, shape, strides, _ = sample
        if not (read := tensor_readers.reader(tensor, shape, strides)):
            unread.append(sample)
            continue
        names = "pesz" if strides else "pes" if None in shape else "pe"
        source.require(f"(found := {source.name(read)}(t{n}))")
        source.lines.append(f"{', '.join(f'{name}{n}' for name in names)} = found")
        if "s" not in names:
            source.namespace[f"s{n}"] = tensor.shape
        _require_the_rest(source, sample)
    return unread


def _require_in_python(source: Source, samples: Sequence[_Sample]) -> None:
    if samples:
        with source.refusing_on(RuntimeError):  # which sparse, nested and opaque tensors raise
            for sample in samples:
                for require in (_require_type, _require_strides, _require_memory, _require_the_rest):
                    require(source, sample)


def _require_type(source: Source, sample: _Sample) -> None:
    t, s, tensor, shape = f"t{sample.number}", f"s{sample.number}", sample.tensor, sample.shape
    place = f"{t}.is_cpu" if tensor.is_cpu else f"{t}.device == {source.name(tensor.device)}"
    source.require(f"type({t}) is {source.name(type(tensor))}", f"{t}.dtype is {source.name(tensor.dtype)}", place)
    source.require(f"not {t}.is_neg()", *[f"not {t}.is_conj()"] * tensor.is_complex())
    if None in shape:
        fixed = (f"{s}[{axis}] == {size}" for axis, size in enumerate(shape) if size is not None)
        source.require(f"len({s} := {t}.shape) == {len(shape)}", *fixed)
    else:
        source.require(f"({s} := {t}.shape) == {source.name(tensor.shape)}")


def _require_strides(source: Source, sample: _Sample) -> None:
    number, tensor, shape, known, _ = sample
    t, s, z, size = f"t{number}", f"s{number}", f"z{number}", tensor.element_size()
    dynamic = [f"{s}[{axis}]" for axis, extent in enumerate(shape) if extent is None]
    if known:
        source.require(f"not {t}.is_contiguous()")
        source.lines.append(f"{z} = {t}.stride()")
        source.require(*(f"({z}[{n}] == {x} or {s}[{n}] == 1)" for n, x in enumerate(known) if x is not None))
        reaches = (f"{f'({s}[{n}] - 1)' if x is None else x - 1} * {z}[{n}]" for n, x in enumerate(shape))
        span = f"(1 + {' + '.join(reaches)}) * {size}"
    else:
        source.require(f"{t}.is_contiguous()")
        span = " * ".join([*dynamic, str(size * math.prod(extent for extent in shape if extent is not None))])
    source.lines.append(f"p{number} = {t}.data_ptr(); e{number} = p{number} + {span}")


def _require_memory(source: Source, sample: _Sample) -> None:
    """Tests that the storage still reaches the tensor's end, since it can be freed or shrunk."""
    p, e = f"p{sample.number}", f"e{sample.number}"
    source.lines.append(f"storage = t{sample.number}.untyped_storage()")
    source.require(f"((start := storage.data_ptr()) and {e} <= start + storage.nbytes() or {e} == {p})")


def _require_the_rest(source: Source, sample: _Sample) -> None:
    """Tests what no native reader does."""
    n, tensor = sample.number, sample.tensor
    if not tensor.is_cpu:
        source.require(f"{source.name(is_nz)}(t{n}) is {is_nz(tensor)}")
    if sample.strides and sample.is_written:
        source.require(f"not {source.name(views.overlaps_itself)}(s{n}, z{n})")


def _require_overlaps(source: Source, kernel: Kernel, pattern: AliasPattern, tensors: Sequence[torch.Tensor]) -> None:
    """Tests that the arguments which the executable takes to be one, or to be apart, are so."""
    written, count = kernel.signature.written, len(pattern)
    if count * sum(written) > _MAX_PAIRS:
        names = ", ".join(f"t{number}" for number in range(count))
        source.require(f"{source.name(kernel.pattern)}([{names}]) == {source.name(pattern)}")
        return

    def view(number: int) -> str:
        return f"(s{number}, z{number}, {tensors[number].element_size()})"

    for b, (group, origin, strides) in enumerate(pattern):
        if origin != b:
            source.require(f"p{b} == p{origin}", *[f"{view(b)} == {view(origin)}"] * bool(strides))
        for a in (a for a in range(b) if pattern[a].group != group and (written[a] or written[b])):
            tests = [f"e{a} <= p{b}", f"e{b} <= p{a}"]
            if strides and pattern[a].strides:
                tests.append(f"{source.name(_interleave)}(p{b} - p{a}, {view(a)}, {view(b)})")
            source.require(f"({' or '.join(tests)})")


@functools.lru_cache(maxsize=1024)
def _interleave(distance: int, a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return views.interleave(distance, views.View(*a), views.View(*b))
