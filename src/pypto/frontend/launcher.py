"""A warm call. Each variant gets a few generated lines that check a call is one of its own, and launch it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import keyword
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pypto.backends.interface import Executable
from pypto.frontend import tensor_checks
from pypto.frontend.call_forms import CallForm, Position, as_given, has_tensors_first
from pypto.frontend.parameters import Arguments, ArgumentType
from pypto.frontend.results import ResultTypes
from pypto.frontend.tracing import Traced
from pypto.ir.aliasing import AliasPattern
from pypto.language import options
from pypto.language.options import stack
from pypto.runtime import dtypes, launches, torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.routing import BACKEND_VARIABLE
from pypto.tracing.generated import Source
from pypto.tracing.guards.assumptions import Guards
from pypto.tracing.guards.traced_numbers import NO_NUMBERS
from pypto.tracing.introspection import UNBOUND
from pypto.tracing.sameness import Identical, constant_key

# Takes the call's positional and keyword arguments, and its results if they are allocated already. Gives what the
# call returns, or NotImplemented if it did not run the kernel.
Launcher = Callable[[tuple[Any, ...], dict[str, Any], Sequence[torch.Tensor] | None], Any]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
_MAX_RECENT = 8  # launchers that a call tries


def refuse(*_: object) -> Any:
    return NotImplemented


def ahead_of(earlier: Launcher, latest: Launcher) -> Launcher:
    """A launcher that tries `latest`, and then the last few before it."""
    return _in_turn((latest, *_parts(earlier)))


def narrowed(launcher: Launcher, kept: Collection[Launcher]) -> Launcher:
    """A launcher that tries only what `launcher` does and is among `kept`."""
    return _in_turn(each for each in _parts(launcher) if each in kept)


def _parts(launcher: Launcher) -> Sequence[Launcher]:
    return getattr(launcher, "parts", [launcher])


def _in_turn(launchers: Iterable[Launcher]) -> Launcher:
    """For a kernel that serves several kinds of call, such as the weights of a model."""
    parts = [each for each in dict.fromkeys(launchers) if each is not refuse][:_MAX_RECENT]

    def in_turn(args: tuple[Any, ...], kwargs: dict[str, Any], given: Sequence[torch.Tensor] | None) -> Any:
        for launcher in parts:
            if (result := launcher(args, kwargs, given)) is not NotImplemented:
                return result
        return NotImplemented

    vars(in_turn)["parts"] = parts  # an object with `__call__` would cost as much again as a launcher that refuses
    return in_turn if len(parts) > 1 else next(iter(parts), refuse)


def make_launchers(
    kernel: Kernel,
    executable: Executable,
    pattern: AliasPattern,
    call: Arguments,
    form: CallForm,
    traced: Traced,
    guards: Sequence[Guards],
) -> tuple[Launcher, Launcher]:
    """Launchers for calls like `call`: with their tensors first, and as given. They leave doubtful calls alone."""
    tensors, kinds, signature = call.tensors, call.types, kernel.signature
    count, source = len(tensors), Source()
    if not count:
        return refuse, refuse
    names = [f"t{number}" for number in range(count)]
    constants = {position: f"c{number}" for number, position in enumerate(call.given)}
    # The tensors come first where they can, since they are what most often tells one variant's call from another's.
    unread = tensor_checks.require_natively(source, tensor_checks.samples(call, pattern, signature))
    _require_constants(source, call, constants, traced.numbers.positions)
    for each in guards:
        _require_guards(source, each)
    _require_settings(source)
    _require_no_tracer(source)
    tensor_checks.require_in_python(source, unread)
    _require_no_gradient(source, kernel, count)
    tensor_checks.require_overlaps(source, kernel, pattern[:count], tensors)
    extents = [f"s{x.parameter}[{x.axis}]{' * 2' * _is_paired(kinds[x.parameter], x.axis)}" for x in signature.sizes]
    scalars = list(extents)
    if traced.numbers is not NO_NUMBERS:
        numbers = ", ".join(constants[position] for position in traced.numbers.positions)
        source.require(f"(numbers := {source.name(traced.numbers.evaluate)}({numbers})) is not None")
        scalars.append("*numbers")
    scalars += [f"*z{number}" for number in range(count) if pattern[number].strides]
    made = _provide_results(source, traced.results, extents, tensors[0].device)
    returned = f"return {', '.join(made)}"
    arguments = ", ".join([*(f"p{number}" for number in range(count)), *(f"{x}.data_ptr()" for x in made), *scalars])
    submit = source.name(functools.partial(_submit, kernel, executable, pattern))
    is_watched = f"{source.name(launches.thread)}.hook or {source.name(torch.autograd.profiler)}._is_profiler_enabled"
    source.lines.append(f"if {is_watched}: {submit}([{', '.join(names + made)}], [{arguments}]); {returned}")
    if targets := "".join(f"t{number}, " for number in range(count) if signature.written[number]):
        source.lines.append(f"{source.name(launches.mark_written)}(({targets}))")
    source.lines += [
        f"if status := {source.name(executable)}({arguments}): {source.name(kernel.fail)}(status)",
        returned,
    ]
    args, kwargs = call.replacing(constants)
    first = _taking(source, [*names, *args], kwargs)
    return first, first if has_tensors_first(form) else _taking(source, *as_given(form, names, args, kwargs))


def _taking(body: Source, args: Sequence[str], kwargs: dict[str, str]) -> Launcher:
    """A launcher that binds these names to the arguments, and goes on with `body`."""
    source = Source()
    source.namespace = dict(body.namespace)
    source.require(f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
    source.lines += ["".join(f"{name}, " for name in args) + "= args"] if args else []
    with source.refusing_on(KeyError) if kwargs else contextlib.nullcontext():
        source.lines += [f"{name} = kwargs[{source.name(key)}]" for key, name in kwargs.items()]
    source.lines += body.lines
    return source.function(["args", "kwargs", "given"])


@dataclass
class Execution:
    kernel: Kernel
    executable: Executable
    pattern: AliasPattern
    arguments: Sequence[int]

    def __call__(self) -> None:
        self.kernel.run(self.executable, self.arguments)


def _submit(
    kernel: Kernel, executable: Executable, pattern: AliasPattern, tensors: Sequence[torch.Tensor], values: list[int]
) -> None:
    launches.submit(launches.Launch(tensors, kernel.signature.written, Execution(kernel, executable, pattern, values)))


def deferred(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[launches.Launch, Any] | None:
    """What a warm call would launch if no gradient were wanted, and what it would return. Nothing is run."""
    held, thread = list[launches.Launch](), launches.thread
    outer, thread.hook = thread.hook, held.append
    try:
        with launches.Accounted():
            result = launcher(args, kwargs, None)
    finally:
        thread.hook = outer
    return (held[0], result) if held else None


def _provide_results(source: Source, results: ResultTypes, extents: Sequence[str], device: torch.device) -> list[str]:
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
    """Written out, they cost far less. If one fails, `hold` may yet find an equal number."""
    tests = [f"{_spelt(source, *guard)} is {source.name(guard.value)}" for guard in guards]
    source.lines += [f"try: holds = {' and '.join(tests) or True}", "except Exception: holds = False"]
    source.require(f"(holds or {source.name(guards.hold)}())")


def _spelt(source: Source, read: Callable[[], object], value: object) -> str:
    if isinstance(read, functools.partial) and value is not UNBOUND:
        if read.func is getattr and _IDENTIFIER.fullmatch(name := read.args[1]) and not keyword.iskeyword(name):
            return f"{source.name(read.args[0])}.{name}"
        if read.func is dict.get and type(read.args[0]) is dict:
            return f"{source.name(read.args[0])}[{source.name(read.args[1])}]"
    return f"{source.name(read)}()"


def _require_settings(source: Source) -> None:
    stage = "host.compile_stage"
    is_same = f"{source.name(options.lookup)}({stage!r}) == {options.lookup(stage)}"
    source.require(f"({stage!r} not in {source.name(stack.ever_set)} or {is_same})")
    # `os.environ.get` raises and catches an error for an absent name, which would be a tenth of a warm call.
    get, key = vars(os.environ)["_data"].get, os.environ.encodekey(BACKEND_VARIABLE)
    source.require(f"{source.name(get)}({source.name(key)}) == {source.name(get(key))}")


def _require_no_tracer(source: Source) -> None:
    source.require(*(f"not {source.name(is_on)}()" for is_on in torch_internals.SIGNS))
    source.require(
        f"not ({source.name(torch_internals.has_function_mode)}() and {source.name(torch_internals.is_pre_dispatch)}())"
    )


def _require_no_gradient(source: Source, kernel: Kernel, count: int) -> None:
    """Refuses the calls that autograd may have to hear of."""
    signature = kernel.signature
    used = (number for number in range(count) if signature.written[number] or signature.read[number])
    any_requires_grad = " or ".join(f"t{number}.requires_grad" for number in used) or "False"
    is_tracked = f"{source.name(torch.is_grad_enabled)}() and ({any_requires_grad})"
    source.require(f"(not ({is_tracked}) or {source.name(launches.thread)}.is_accounted)")
    source.require(f"{source.name(torch_internals.forward_ad)}._current_level < 0")


def _is_paired(kind: ArgumentType, axis: int) -> bool:
    return kind.dtype in dtypes.PAIRED and axis == len(kind.shape) - 1
