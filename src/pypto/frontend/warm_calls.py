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
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypto.frontend.call_forms import CallForm, Position, as_given, has_tensors_first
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
from pypto.runtime.results import SIZE_FUNCTIONS, ResultTypes
from pypto.runtime.routing import BACKEND_VARIABLE
from pypto.runtime.torch_tensors import is_nz
from pypto.tracing.generated import Source
from pypto.tracing.guards.assumptions import Guards
from pypto.tracing.guards.traced_numbers import NO_NUMBERS
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.sameness import Identical, constant_key

# Takes the call's positional and keyword arguments, and its results if they are allocated already. Returns what
# the call returns, or NotImplemented if it did not run the kernel.
Launcher = Callable[[tuple[Any, ...], dict[str, Any], Given], Any]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
_MAX_RECENT = 8  # launchers that a call tries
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
    held = list[Launch]()
    with launches.Intercepted(held.append):
        launcher(args, kwargs, None)
    return held[0] if held else None


def make_launchers(
    model: Launch, call: Arguments, form: CallForm, traced: Traced, guards: Sequence[Guards]
) -> tuple[Launcher, Launcher]:
    """Returns launchers for calls like the one that made `model`: with their tensors first, and as they were given."""
    if not call.tensors:
        return refuse, refuse
    source, samples = Source(), list(_samples(model, traced.types))
    constants = {position: f"c{number}" for number, position in enumerate(call.given)}
    # The tensors come first where they can, since they are what most often tells one variant's call from another's.
    unread = _require_natively(source, samples)
    _require_constants(source, call, constants, traced.numbers.positions)
    for each in guards:
        _require_guards(source, each)
    _require_settings(source)
    _require_no_capture(source)
    _require_in_python(source, unread)
    _require_no_gradient(source, model.kernel, len(samples))
    _require_overlaps(source, model.kernel, model.pattern[: len(samples)], model.tensors)
    if has_numbers := traced.numbers is not NO_NUMBERS:
        inputs = ", ".join(constants[position] for position in traced.numbers.positions)
        source.require(f"(numbers := {source.name(traced.numbers.evaluate)}({inputs})) is not None")
    _bind_and_run(source, model, traced.types, ["*numbers"] if has_numbers else [])
    names, (args, kwargs) = [f"t{each.number}" for each in samples], call.replacing(constants)
    first = _taking(source, [*names, *args], kwargs)
    return first, first if has_tensors_first(form) else _taking(source, *as_given(form, names, args, kwargs))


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
    source.lines.append(f"if {is_watched}: return {launch}([{', '.join(tensors + results)}], [{arguments}]).submit()")
    if written := "".join(f"{tensor}, " for tensor in itertools.compress(tensors, signature.written)):
        source.lines.append(f"{source.name(torch_internals.mark_written)}(({written}))")
    source.lines.append(
        f"if status := {source.name(model.executable)}({arguments}): {source.name(kernel.fail)}(status)"
    )
    source.lines.append(f"return {', '.join(results)}")


def _extents(number: int, kind: ArgumentType) -> list[str]:
    """Writes out `dtypes.extents_of`."""
    *leading, last = (f"s{number}[{axis}]" for axis in range(len(kind.shape)))
    return [*leading, f"({last} * 2)" if kind.dtype in dtypes.PAIRED else last]


def _provide_results(source: Source, results: ResultTypes, sizes: dict[Var, str], device: torch.device) -> list[str]:
    """Writes the lines that allocate the results, or test those given. Returns their names."""
    names = [f"r{number}" for number in range(results.count)]
    if not names:
        source.require("not given")
        return names
    for axes in results.named_axes.values():
        source.require(*(f"s{a}[{i}] == s{b}[{j}]" for (a, i), (b, j) in itertools.pairwise(axes)))
    source.namespace |= SIZE_FUNCTIONS  # an extent prints as calls of these
    shapes = ("".join(f"{extent.show(sizes.__getitem__)}, " for extent in shape) for shape in results.extents)
    source.lines.append(f"shapes = {''.join(f'({shape}), ' for shape in shapes)}")
    source.require(f"(given is None or {source.name(results.describe)}(given, shapes))")
    allocated = f"{source.name(results.allocate)}(shapes, {source.name(device)})"
    source.lines.append(f"{', '.join(names)}, = given or {allocated}")
    source.require(f"type(r0) is {source.name(torch.Tensor)}")  # under one of torch's modes, it may have no memory
    return names


# What a call must share with the model, other than its tensors


def _require_constants(
    source: Source, call: Arguments, names: dict[Position, str], at_run_time: Collection[Position]
) -> None:
    key, given = source.name(constant_key), call.given
    tested = {names[position]: value for position, value in given.items() if position not in at_run_time}
    # A default is not in the call, but may be mutated all the same.
    defaults = (x for x in call.constants.values() if not any(x is value for value in given.values()))
    tested |= {source.name(x): x for x in defaults if not isinstance(x, int | float | str | None)}
    for read, value in tested.items():
        is_fixed = isinstance(value, int | float | str | None) or isinstance(constant_key(value), Identical)
        shortcut = f"{read} is {source.name(value)} or " if is_fixed else ""
        source.require(f"({shortcut}{key}({read}) == {source.name(constant_key(value))})")


def _require_guards(source: Source, guards: Guards) -> None:
    """Writes the guards out as tests of identity, which cost far less. If one fails, `hold` may find an equal value."""
    tests = [f"{_guarded_read(source, guard.read, guard.value)} is {source.name(guard.value)}" for guard in guards]
    source.lines += [f"try: holds = {' and '.join(tests) or True}", "except Exception: holds = False"]
    source.require(f"(holds or {source.name(guards.hold)}())")


def _guarded_read(source: Source, read: Callable[[], object], value: object) -> str:
    if isinstance(read, functools.partial) and value is not UNBOUND:
        if read.func is getattr and _IDENTIFIER.fullmatch(name := read.args[1]) and not keyword.iskeyword(name):
            return _attribute(source, read.args[0], name)
        if read.func is dict.get and type(read.args[0]) is dict:
            return f"{source.name(read.args[0])}[{source.name(read.args[1])}]"
    return f"{source.name(read)}()"


def _attribute(source: Source, owner: object, name: str) -> str:
    return f"{source.name(owner)}.{name}"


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


def _require_no_gradient(source: Source, kernel: Kernel, count: int) -> None:
    """Refuses the calls that autograd may have to hear of."""
    signature = kernel.signature
    used = (number for number in range(count) if signature.written[number] or signature.read[number])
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
