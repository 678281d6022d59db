"""The decorators: `jit`, which makes a function a kernel, and the mark of a helper."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from pypto import checker, forks
from pypto.backends import subnormals
from pypto.error import PyptoError, type_error
from pypto.frontend import launcher, variant_cache
from pypto.frontend.call_forms import CallForm, is_wrapped, tensors_first
from pypto.frontend.parameters import RECEIVERS, Arguments, Parameters
from pypto.frontend.variants import Given, Groups, Variants, chosen_mode
from pypto.ir.location import NOWHERE
from pypto.language.scalars.integers import SymbolicScalar
from pypto.runtime import launches, torch_internals
from pypto.runtime.kernel import prepare_backend
from pypto.runtime.torch_tensors import computed, is_lazy, with_lazy_computed
from pypto.tools import profiling
from pypto.torch_bridge import autograd, gradients, graph_calls
from pypto.tracing.definitions import Definition, users_line

if TYPE_CHECKING:
    from pypto.tools.exporting import Exported

F = TypeVar("F", bound=Callable[..., Any])
K = TypeVar("K", bound="JitKernel")
Options = Mapping[str, object] | None
Folder = str | PathLike[str]

_kernels: weakref.WeakSet[JitKernel] = weakref.WeakSet()


class JitKernel:
    """A kernel. Call it with torch tensors, or with `from_torch` results, and with constants."""

    __name__: str
    _variants_class, is_differentiable = Variants, False

    def __init__(self, function: types.FunctionType, groups: Groups, definition: Definition | None = None) -> None:
        if not isinstance(function, types.FunctionType):
            type_error(f"jit decorates a plain function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function, self._groups, self._definition = function, groups, definition or Definition(function)
        self._names = tuple(inspect.signature(function).parameters)
        # A kernel that merely stands in a class, with a tensor first, is called without the object.
        self.is_method = any(name in RECEIVERS for name in self._names[:1])
        self._variants: dict[CallForm, Variants] = {}
        self._warm: launcher.Launcher = launcher.refuse  # for calls as they are given
        self._warm_methods: dict[int, launcher.Launcher] = {}  # by the id of `self`, which each launcher tests
        self.in_graphs: dict[Hashable, Any] = {}
        chosen_mode(groups)
        # Read now, while the file is what was imported.
        linecache.checkcache(function.__code__.co_filename)
        linecache.getlines(function.__code__.co_filename, function.__globals__)
        _kernels.add(self)
        prepare_backend()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from pypto.torch_bridge.dynamo import call_from_dynamo

            return call_from_dynamo(self, *tensors_first(args, kwargs, self._names))
        result = self._warm(args, kwargs, None)
        return self._call_slowly(args, kwargs) if result is NotImplemented else result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundKernel(self, instance) if instance is not None and self.is_method else self

    def call_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As a method. Each object has its own launchers, so that a model's many layers do not crowd each other out."""
        if is_dynamo_compiling():
            return self(*args, **kwargs)
        result = self._warm_methods.get(id(args[0]), launcher.refuse)(args, kwargs, None)
        return self._call_slowly(args, kwargs, id(args[0])) if result is NotImplemented else result

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], receiver: int | None = None) -> Any:
        warm = self._warm if receiver is None else self._warm_methods.get(receiver, launcher.refuse)
        if torch.is_grad_enabled() and (found := launcher.deferred(warm, args, kwargs)):
            return self._launch_tracked(*found)
        if torch_internals.is_jit_tracing():
            args = tuple(map(self._as_constant, (*self._names, *[""] * len(args))[: len(args)], args))
            kwargs = {name: self._as_constant(name, value) for name, value in kwargs.items()}
        form, args, kwargs = tensors_first(args, kwargs, self._names)
        if is_wrapped(form):
            return self.call_unwrapped(form, args, kwargs)
        variants = self._variants_for(form)
        evictions, result = variants.evictions, self._check_and_launch(form, args, kwargs, None)
        if variants.evictions != evictions:
            self._drop_own_launchers()  # which would keep those variants alive
        latest = variants.latest_as_given
        if receiver is None:
            self._warm = launcher.ahead_of(self._warm, latest)
        else:
            self._warm_methods[receiver] = launcher.ahead_of(self._warm_methods.get(receiver, launcher.refuse), latest)
        return result

    def _launch_tracked(self, launch: launches.Launch, results: Any) -> Any:
        """Runs a call that would be warm but for autograd. Finding its variant is most of the cost of a small call."""

        def run() -> Any:
            launches.submit(launch)
            return results

        execution = cast(launcher.Execution, launch.execute)
        kernel, tensors = execution.kernel, launch.tensors[: len(launch.tensors) - len(gradients.as_tuple(results))]
        if not self.is_differentiable:
            return gradients.without_derivative(kernel, tensors, run)
        first = len(launch.tensors) + len(kernel.signature.sizes)
        numbers = execution.arguments[first : first + len(kernel.program.scalars)]
        return autograd.with_derivative(kernel, tensors, run, numbers, execution.pattern)

    def _as_constant(self, name: str, value: Any) -> Any:
        """`torch.jit.trace` makes a tensor of a size, and warns that the graph is fixed to it once it is read."""
        is_size = isinstance(value, torch.Tensor) and not value.dim() and self._definition.tensor(name) is None
        return value.item() if is_size else value

    def __repr__(self) -> str:
        return f"<pypto kernel {self.__name__}>"

    def copied_as(self, kind: type[K]) -> K:
        """It shares no variant."""
        return kind(self._function, self._groups, self._definition)

    def __copy__(self) -> JitKernel:
        return self

    def __deepcopy__(self, _: object) -> JitKernel:
        return self

    def __reduce__(self) -> str | tuple[object, ...]:
        """By name, as a function is. If the name is not the kernel's, as after `fast = jit(slow)`, by its function."""
        name = self._function.__qualname__
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return type(self), (self._function, self._groups)

    def call_unwrapped(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given = None) -> Any:
        """A call as `tensors_first` leaves it."""
        variants = self._variants.get(form)
        result = variants.warm(args, kwargs, given) if variants else NotImplemented
        return self._check_and_launch(form, args, kwargs, given) if result is NotImplemented else result

    @subnormals.kept()
    def check(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> list[checker.Finding]:
        """The faults of this call, found by interpreting it on copies of the tensors.

        With a `target`, "DAV_2201" or "DAV_3510", also what Ascend PyPTO would refuse to compile for that chip.
        """
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        return variants.check(arguments._replace(tensors=[*map(computed, arguments.tensors)]), target)

    @subnormals.kept()
    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """What the CPU backend makes of this call, by source line; or the Triton backend's source. Nothing is run.

        `show` appends listings: "ir" and "schedule" (after each pass), "llvm", "assembly" and "triton".
        """
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        return variants.explain(arguments, show)

    @subnormals.kept()
    def export(
        self, folder: Folder, /, *args: Any, cpu: str | None = None, symbol: str | None = None, **kwargs: Any
    ) -> Exported:
        """Writes `<name>.h` and `<name>.o` into `folder`, for calls like this one from C. Nothing is run.

        `cpu` is a name as in PYPTO_CPU, by default this processor. `symbol` is another name for the function and files.
        """
        with forks.importing:
            from pypto.tools.exporting import export  # with LLVM, which is slow to load

        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        with _blaming_the_call():
            return export(variants.c_interface(arguments), folder, cpu, symbol)

    def forget(self) -> None:
        """Drops the compiled variants."""
        self._variants = {}
        self._drop_own_launchers()

    def _drop_own_launchers(self) -> None:
        self._warm, self._warm_methods = launcher.refuse, {}

    def _variants_for(self, form: CallForm) -> Variants:
        if (variants := self._variants.get(form)) is None:
            with _blaming_the_call():
                parameters = Parameters(self._function, self._definition, form)
            variants = self._variants.setdefault(form, self._variants_class(self._function, parameters, self._groups))
        return variants

    def _checked(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variants, Arguments]:
        variants = self._variants_for(form)
        with _blaming_the_call():
            arguments = variants.parameters.bind(args, kwargs)
            if arguments.tensors:
                variants.device_of(arguments.tensors)
        return variants, arguments

    @subnormals.kept()
    def _check_and_launch(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given) -> Any:
        if torch_internals.are_watching(args):
            return graph_calls.record(self, form, self._variants_for(form), args, kwargs)
        variants, arguments = self._checked(form, args, kwargs)
        if not (any(map(is_lazy, arguments.tensors)) or gradients.are_tracked(arguments.tensors)):
            return variants.launch(arguments, given)
        variant = variants.select(arguments)
        with _blaming_the_call():
            tensors = with_lazy_computed(arguments.tensors, variant.kernel.signature)
        launch = functools.partial(variants.launch, arguments._replace(tensors=tensors), given)
        if not self.is_differentiable:
            return gradients.without_derivative(variant.kernel, arguments.tensors, launch)
        numbers = variant.trace.numbers.values(arguments.given) or ()
        return autograd.with_derivative(variant.kernel, arguments.tensors, launch, numbers)


class BoundKernel:
    """A kernel that is a method, with its object, which is its first constant."""

    def __init__(self, kernel: JitKernel, instance: object) -> None:
        self.kernel, self.instance = kernel, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel.call_on((self.instance, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.kernel, name)
        if name == "export":
            return lambda folder, /, *args, **kwargs: member(folder, self.instance, *args, **kwargs)
        return functools.partial(member, self.instance) if name in ("check", "explain") else member

    def __reduce__(self) -> tuple[object, ...]:
        return BoundKernel, (self.kernel, self.instance)


@contextlib.contextmanager
def _blaming_the_call() -> Iterator[None]:
    try:
        yield
    except PyptoError as error:
        if (where := users_line()) is not NOWHERE:
            error.args = (f"{error}\n{where.render()}",)
        raise


class JitOptions(TypedDict, total=False):
    host_options: Options
    codegen_options: Options
    pass_options: Options
    runtime_options: Options
    verify_options: Options
    debug_options: Options
    new_ir: bool
    create_new_logical_tensor: bool


def forget_all() -> None:
    for kernel in list(_kernels):
        kernel.forget()


def _drop_launchers() -> None:
    for kernel in list(_kernels):
        kernel._drop_own_launchers()
        for variants in list(kernel._variants.values()):
            variants.drop_launchers()


profiling.on_switch.append(_drop_launchers)
variant_cache.on_sweep.append(_drop_launchers)


@overload
def jit(func: Callable[..., Any], **options: Unpack[JitOptions]) -> JitKernel: ...
@overload
def jit(func: None = None, **options: Unpack[JitOptions]) -> Callable[[Callable[..., Any]], JitKernel]: ...
def jit(
    func: Any = None,
    *,
    host_options: Options = None,
    codegen_options: Options = None,
    pass_options: Options = None,
    runtime_options: Options = None,
    verify_options: Options = None,
    debug_options: Options = None,
    new_ir: bool = True,
    create_new_logical_tensor: bool = False,
) -> Any:
    """Makes a function a kernel, compiled at its first call. `runtime_options` is read anew at each call.

    `new_ir` and `create_new_logical_tensor` choose between Ascend's front ends, and change nothing here.
    """
    copied = {
        "host_options": host_options,
        "codegen_options": codegen_options,
        "pass_options": pass_options,
        "verify_options": verify_options,
        "debug_options": debug_options,
    }
    groups = {name: dict(group or {}) for name, group in copied.items()} | {"runtime_options": runtime_options or None}
    return functools.partial(JitKernel, groups=groups) if func is None else JitKernel(func, groups)


def function(func: F | None = None, **_: object) -> Any:
    """Marks a helper. Any function that a kernel calls is inlined, marked or not."""
    if func is not None and not inspect.isfunction(func):
        type_error(f"frontend.function decorates a plain function, not {type(func).__name__}")
    if func is None:
        return function
    Definition(func)
    return func


def dynamic(name: str) -> SymbolicScalar:
    """A name for a dynamic axis in an annotation. In the kernel it is the size of the first axis that has it."""
    return SymbolicScalar(name)
