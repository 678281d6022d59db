"""A warm call. Each variant gets a few generated lines that check a call is one of its own, and launch it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import keyword
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from pypto.backends.interface import Executable
from pypto.checker import SizeWatch
from pypto.frontend import gradients, tracers, warned
from pypto.frontend.guards import Guards, constant_key
from pypto.frontend.parameters import Arguments, ArgumentType
from pypto.frontend.results import ResultTypes
from pypto.ir.aliasing import AliasPattern
from pypto.language import options
from pypto.language.options import stack
from pypto.language.state.places import UNBOUND
from pypto.runtime import launches
from pypto.runtime.formats import is_nz
from pypto.runtime.kernel import Kernel
from pypto.runtime.routing import BACKEND_VARIABLE

# Takes the call's positional and keyword arguments, and its results if they are allocated already. Gives what the
# call returns, or NotImplemented if it did not run the kernel.
Launcher = Callable[[tuple[Any, ...], dict[str, Any], Sequence[torch.Tensor] | None], Any]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
_MAX_PAIRS = 4096  # of arguments that a launcher tests for overlap one by one. Past that it sorts them


def refuse(*_: object) -> Any:
    return NotImplemented


class _Recent(tuple[Launcher, ...]):
    """The launchers of a kernel that serves several kinds of call in turn, such as the weights of a model."""

    LIMIT = 8

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Sequence[torch.Tensor] | None) -> Any:
        for launcher in self:
            if (result := launcher(args, kwargs, given)) is not NotImplemented:
                return result
        return NotImplemented


def ahead_of(earlier: Launcher, latest: Launcher) -> Launcher:
    """A launcher that tries `latest`, and then the last few before it."""
    return _in_turn((latest, *_parts(earlier)))


def narrowed(launcher: Launcher, kept: Collection[Launcher]) -> Launcher:
    """A launcher that tries only what `launcher` does and is among `kept`."""
    return _in_turn(each for each in _parts(launcher) if each in kept)


def _parts(launcher: Launcher) -> Sequence[Launcher]:
    return launcher if isinstance(launcher, _Recent) else [launcher]


def _in_turn(launchers: Iterable[Launcher]) -> Launcher:
    useful = [each for each in dict.fromkeys(launchers) if each is not refuse]
    return _Recent(useful[: _Recent.LIMIT]) if len(useful) > 1 else next(iter(useful), refuse)


class _Source:
    """Objects reach the generated lines through numbered names. Of the user's text, only plain identifiers do."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, object] = {}

    def name(self, value: object) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def require(self, *conditions: str) -> None:
        if conditions:
            self.lines.append(f"if not ({' and '.join(conditions)}): return NotImplemented")

    @contextlib.contextmanager
    def refusing_on(self, error: type[Exception]) -> Iterator[None]:
        start = len(self.lines)
        yield
        body = (f"    {line}" for line in self.lines[start:])
        self.lines[start:] = ["try:", *body, f"except {self.name(error)}: return NotImplemented"]


def make_launcher(
    kernel: Kernel,
    executable: Executable,
    pattern: AliasPattern,
    call: Arguments,
    results: ResultTypes,
    guards: Sequence[Guards],
    watch: SizeWatch,
) -> Launcher:
    """A launcher for calls like `call`. It leaves to the full checks every call that it is not sure of."""
    tensors, kinds, args, kwargs = call.tensors, call.types, (*call.tensors, *call.args), call.kwargs
    count, source = len(tensors), _Source()
    if not count or any(each.group != each.origin for each in pattern) or any(kind.dtype.bits == 4 for kind in kinds):
        return refuse
    source.require(f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
    source.lines.append("".join(f"t{number}, " for number in range(len(args))) + "= args")
    _require_constants(source, args, kwargs, count, call.constants)
    for each in guards:
        _require_guards(source, each)
    _require_settings(source)
    _require_no_tracer(source)
    with source.refusing_on(RuntimeError):  # which sparse, nested and opaque tensors raise, at no cost to the others
        for number, (tensor, kind) in enumerate(zip(tensors, kinds, strict=True)):
            _require_tensor(source, number, tensor, kind)
            _require_memory(source, number, tensor, kind)
    _require_no_gradient(source, kernel, count)
    if is_long := count * sum(kernel.signature.written) > _MAX_PAIRS:
        starts = ", ".join(f"p{number}" for number in range(count))
        lengths = ", ".join(f"e{number} - p{number}" for number in range(count))
        source.require(f"{source.name(kernel.pattern)}([{starts}], [{lengths}]) == {source.name(pattern[:count])}")
    for b, sharing in enumerate(() if is_long else pattern[:count]):
        if sharing.origin != b:
            source.require(f"p{b} == p{sharing.origin}")
        apart = [
            a
            for a in range(b)
            if pattern[a].group != sharing.group and (kernel.signature.written[a] or kernel.signature.written[b])
        ]
        source.require(*(f"(e{a} <= p{b} or e{b} <= p{a})" for a in apart))
    extents = [f"s{size.parameter}[{size.axis}]" for size in kernel.signature.sizes]
    made = _provide_results(source, results, extents, tensors[0].device)
    names = [f"t{number}" for number in range(count)] + made
    returned = f"return {', '.join(made)}"
    if is_suspect := watch.condition(extents):
        source.lines.append(f"if {is_suspect}: {source.name(watch.examine)}([{', '.join(extents)}], args[:{count}])")
    submit = source.name(functools.partial(_submit, kernel, executable))
    is_watched = f"{source.name(launches.thread)}.hook or {source.name(torch.autograd.profiler)}._is_profiler_enabled"
    source.lines.append(f"if {is_watched}: {submit}({', '.join(names)}); {returned}")
    if targets := "".join(f"t{number}, " for number in range(count) if kernel.signature.written[number]):
        source.lines.append(f"{source.name(launches.mark_written)}(({targets}))")
    arguments = [f"p{number}" for number in range(count)] + [f"{name}.data_ptr()" for name in made] + extents
    source.lines.append(
        f"if status := {source.name(executable)}({', '.join(arguments)}): {source.name(kernel.fail)}(status)"
    )
    exec("\n    ".join(["def launch(args, kwargs, given):", *source.lines, returned]), source.namespace)
    return source.namespace.pop("launch")  # type: ignore[return-value]


def _submit(kernel: Kernel, executable: Executable, *tensors: torch.Tensor) -> None:
    execute = functools.partial(kernel.run, executable, [t.data_ptr() for t in tensors], [t.shape for t in tensors])
    launches.submit(launches.Launch(tensors, kernel.signature.written, execute))


def _provide_results(source: _Source, results: ResultTypes, extents: Sequence[str], device: torch.device) -> list[str]:
    """Gives the names that the results have in the generated lines."""
    names = [f"r{number}" for number in range(results.count)]
    if not names:
        source.require("not given")
        return names
    for axes in results.named_axes.values():
        source.require(*(f"s{a}[{i}] == s{b}[{j}]" for (a, i), (b, j) in itertools.pairwise(axes)))
    source.lines.append(f"shapes = {source.name(results.shapes)}({', '.join(extents)})")
    source.require(f"(given is None or {source.name(results.describe)}(given, shapes))")
    source.lines.append(
        f"{', '.join(names)}, = given or {source.name(results.allocate)}(shapes, {source.name(device)})"
    )
    source.require(f"type(r0) is {source.name(torch.Tensor)}")  # under one of torch's modes, it may have no memory
    return names


def _require_constants(
    source: _Source, args: tuple[Any, ...], kwargs: dict[str, Any], count: int, constants: Sequence[object]
) -> None:
    key = source.name(constant_key)
    given = {f"t{number}": args[number] for number in range(count, len(args))}
    given |= {f"kwargs.get({source.name(name)}, {key})": value for name, value in kwargs.items()}
    # A default is not in the call, but may be mutated all the same.
    given |= {source.name(x): x for x in constants if not any(x is value for value in given.values())}
    for read, value in given.items():
        is_immutable = isinstance(value, int | float | str | None)
        shortcut = f"{read} is {source.name(value)} or " if is_immutable else ""
        source.require(f"({shortcut}{key}({read}) == {source.name(constant_key(value))})")


def _require_guards(source: _Source, guards: Guards) -> None:
    """Written out, they cost far less. If one fails, `hold` may yet find an equal number."""
    tests = [f"{_spelt(source, *guard)} is {source.name(guard.value)}" for guard in guards]
    source.lines += [f"try: holds = {' and '.join(tests) or True}", "except Exception: holds = False"]
    source.require(f"(holds or {source.name(guards.hold)}())")


def _spelt(source: _Source, read: Callable[[], object], value: object) -> str:
    if isinstance(read, functools.partial) and value is not UNBOUND:
        if read.func is getattr and _IDENTIFIER.fullmatch(name := read.args[1]) and not keyword.iskeyword(name):
            return f"{source.name(read.args[0])}.{name}"
        if read.func is dict.get and type(read.args[0]) is dict:
            return f"{source.name(read.args[0])}[{source.name(read.args[1])}]"
    return f"{source.name(read)}()"


def _require_settings(source: _Source) -> None:
    stage = "host.compile_stage"
    is_same = f"{source.name(options.lookup)}({stage!r}) == {options.lookup(stage)}"
    source.require(f"({stage!r} not in {source.name(stack.ever_set)} or {is_same})")
    # `os.environ.get` raises and catches an error for an absent name, which would be a tenth of a warm call.
    get, key = vars(os.environ)["_data"].get, os.environ.encodekey(BACKEND_VARIABLE)
    source.require(f"{source.name(get)}({source.name(key)}) == {source.name(get(key))}")


def _require_no_tracer(source: _Source) -> None:
    source.require(*(f"not {source.name(is_on)}()" for is_on in tracers.SIGNS))
    source.require(f"not ({source.name(tracers.has_function_mode)}() and {source.name(tracers.is_pre_dispatch)}())")


def _require_no_gradient(source: _Source, kernel: Kernel, count: int) -> None:
    """Refuses the calls in which `gradients.accounted` has something to do."""

    def any_requires_grad(flags: Sequence[bool]) -> str:
        return " or ".join(f"t{number}.requires_grad" for number in range(count) if flags[number]) or "False"

    written, read = any_requires_grad(kernel.signature.written), any_requires_grad(kernel.signature.read)
    is_news = f"{gradients.LOST!r} not in {source.name(warned.by(kernel))}"
    is_tracked = f"{source.name(torch.is_grad_enabled)}() and ({written} or (({read}) and {is_news}))"
    source.require(f"(not ({is_tracked}) or {source.name(tracers.is_below_autograd)}())")
    source.require(f"{source.name(tracers.forward_ad)}._current_level < 0")


def _require_tensor(source: _Source, number: int, tensor: torch.Tensor, kind: ArgumentType) -> None:
    t = f"t{number}"
    place = f"{t}.is_cpu" if tensor.is_cpu else f"{t}.device == {source.name(tensor.device)}"
    source.require(f"type({t}) is {source.name(type(tensor))}", f"{t}.dtype is {source.name(tensor.dtype)}", place)
    source.require(f"{t}.is_contiguous()", f"not {t}.is_neg()", *[f"not {t}.is_conj()"] * tensor.is_complex())
    if not tensor.is_cpu:
        source.require(f"{source.name(is_nz)}({t}) is {is_nz(tensor)}")
    if None in kind.shape:
        source.lines.append(f"s{number} = {t}.shape")
        fixed = (f"s{number}[{axis}] == {size}" for axis, size in enumerate(kind.shape) if size is not None)
        source.require(f"len(s{number}) == {len(kind.shape)}", *fixed)
    else:
        source.require(f"{t}.shape == {source.name(tensor.shape)}")


def _require_memory(source: _Source, number: int, tensor: torch.Tensor, kind: ArgumentType) -> None:
    """Names its address `p` and its end `e`. Its storage must reach that far: it can be freed or shrunk under it."""
    t, p, e = f"t{number}", f"p{number}", f"e{number}"
    fixed = tensor.element_size() * math.prod(size for size in kind.shape if size is not None)
    size = "".join(f"s{number}[{axis}] * " for axis, size in enumerate(kind.shape) if size is None) + str(fixed)
    source.lines.append(f"{p} = {t}.data_ptr(); {e} = {p} + {size}; storage = {t}.untyped_storage()")
    source.require(f"((start := storage.data_ptr()) and {e} <= start + storage.nbytes() or {e} == {p})")
