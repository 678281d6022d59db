"""The decorators: `jit`, which makes a function a kernel, and `function`, which marks a helper.

A call of a kernel goes the first of these ways that it can:

1. Dynamo is reading the caller: it becomes a node of Dynamo's graph (`torch_bridge/dynamo.py`).
2. It is like an earlier call: a generated launcher runs it (`warm_calls.py`).
3. It would be warm but for autograd: the launcher makes the launch, and autograd is told of it.
4. Torch is capturing or transforming it: it goes through torch's dispatcher (`torch_bridge/graph_calls.py`).
5. Its arguments are checked, its variant is found or traced (`variants.py`), and the next call like it will be warm.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from pypto import checker, forks
from pypto.backends import subnormals
from pypto.error import PyptoError, type_error
from pypto.frontend import warm_calls, whole_modules
from pypto.frontend.call_forms import CallForm, is_wrapped, tensors_first
from pypto.frontend.parameters import RECEIVERS, Arguments, Parameters, call_syntax
from pypto.frontend.variants import Groups, Variants, chosen_mode, on_sweep
from pypto.ir.location import NOWHERE
from pypto.language.locations import hide_our_frames, with_short_tracebacks
from pypto.language.scalars.integers import SymbolicScalar
from pypto.runtime import launches, torch_internals
from pypto.runtime.kernel import prepare_backend
from pypto.runtime.launches import Given, Launch
from pypto.runtime.torch_tensors import computed
from pypto.tools import eager, profiling
from pypto.tools.display import Report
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
    """A kernel. Call it with torch tensors, or with `from_torch` results, and with constants.

    Pickles may name this class, its subclass and `BoundKernel`, so they keep their names and their modules.
    """

    __name__: str
    is_differentiable = False

    def __init__(self, function: types.FunctionType, groups: Groups, definition: Definition | None = None) -> None:
        if not isinstance(function, types.FunctionType):
            type_error(f"jit takes a plain function or a torch module, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function, self._groups, self._definition = function, groups, definition or Definition(function)
        self._names = call_syntax(function, self._definition)
        # A kernel that merely stands in a class, with a tensor first, is called without the object.
        self.is_method = any(name in RECEIVERS for name in self._names.in_order[:1])
        self._variants: dict[CallForm, Variants] = {}
        self._warm: warm_calls.Launcher = warm_calls.refuse  # for calls as they are given
        self._warm_methods: dict[int, warm_calls.Launcher] = {}  # by the id of `self`, which each launcher tests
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
        try:
            result = self._warm(args, kwargs, None)
            return self._call_slowly(args, kwargs) if result is NotImplemented else result
        except PyptoError as error:
            hide_our_frames(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundKernel(self, instance) if instance is not None and self.is_method else self

    def call_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a method. Each object has its own launchers, so that a model's layers do not crowd each other out."""
        if is_dynamo_compiling():
            return self(*args, **kwargs)
        try:
            result = self._warm_methods.get(id(args[0]), warm_calls.refuse)(args, kwargs, None)
            return self._call_slowly(args, kwargs, id(args[0])) if result is NotImplemented else result
        except PyptoError as error:
            hide_our_frames(error)
            raise

    def _launcher_for(self, receiver: int | None) -> warm_calls.Launcher:
        return self._warm if receiver is None else self._warm_methods.get(receiver, warm_calls.refuse)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], receiver: int | None = None) -> Any:
        if torch.is_grad_enabled() and (launch := warm_calls.held_back(self._launcher_for(receiver), args, kwargs)):
            return warm_calls.outputs_of(
                launch, self._submit(launch, launch.tensors[: len(launch.tensors) - launch.kernel.results.count])
            )
        if torch_internals.is_jit_tracing():
            args = tuple(map(self._as_constant, (*self._names.in_order, *[""] * len(args))[: len(args)], args))
            kwargs = {name: self._as_constant(name, value) for name, value in kwargs.items()}
        form, args, kwargs = tensors_first(args, kwargs, self._names)
        if is_wrapped(form):
            return self.call_unwrapped(form, args, kwargs)
        variants = self.variants_for(form)
        evictions, result = variants.evictions, self._check_and_launch(form, args, kwargs, None)
        if variants.evictions != evictions:
            self._drop_own_launchers()  # which would keep those variants alive
        warm = warm_calls.ahead_of(self._launcher_for(receiver), variants.latest_as_given)
        if receiver is None:
            self._warm = warm
        else:
            self._warm_methods[receiver] = warm
        return result

    @subnormals.kept()
    def _check_and_launch(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given) -> Any:
        if torch_internals.needs_dispatcher(args):
            return graph_calls.dispatch(self, form, self.variants_for(form), args, kwargs, given)
        variants, arguments = self._checked(form, args, kwargs)
        is_eager = eager.is_on() and not (given or launches.thread.hook)  # a graph would replay one call's values
        variant = variants.evaluate(arguments) if is_eager else variants.select(arguments)
        with _blaming_the_call():
            arguments = variants.with_hidden(variant.trace, arguments, given, is_launched=True)
            operands = variants.bind(variant.kernel, variant.trace, arguments, given)
        launch = variants.prepare(variant, arguments, operands)
        returned = self._submit(launch, arguments.tensors) if variant.is_runnable else launch.returned
        return returned if given else warm_calls.outputs_of(launch, returned)

    def _submit(self, launch: Launch, arguments: Sequence[torch.Tensor]) -> Any:
        """Submits a launch, and tells autograd of it."""
        if not self.is_differentiable:
            return gradients.without_derivative(launch.kernel, arguments, launch.submit)
        numbers = launch.kernel.signature.numbers_in(launch.arguments)
        return autograd.with_derivative(launch.kernel, arguments, launch.submit, numbers, launch.pattern)

    def _as_constant(self, name: str, value: Any) -> Any:
        """Returns a size as an int, where `torch.jit.trace` made a tensor of it. Torch warns that it is now fixed."""
        is_size = isinstance(value, torch.Tensor) and not value.dim() and self._definition.tensor(name) is None
        return value.item() if is_size else value

    @property
    def inlined(self) -> Callable[..., Any]:
        """What another kernel calls in its place."""
        return self._function

    def __repr__(self) -> str:
        return f"<pypto kernel {self.__name__}>"

    def copied_as(self, kind: type[K]) -> K:
        """Returns a kernel of the same function and options, which shares no variant with this one."""
        return kind(self._function, self._groups, self._definition)

    def __copy__(self) -> JitKernel:
        return self

    def __deepcopy__(self, _: object) -> JitKernel:
        return self

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickles the kernel by name, or by its function if the name is not its own, as after `fast = jit(slow)`."""
        name = self._function.__qualname__
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return type(self), (self._function, self._groups)

    def call_unwrapped(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given = None) -> Any:
        """Makes a call that `tensors_first` has rearranged."""
        variants = self._variants.get(form)
        result = variants.warm(args, kwargs, given) if variants else NotImplemented
        return self._check_and_launch(form, args, kwargs, given) if result is NotImplemented else result

    @with_short_tracebacks
    @subnormals.kept()
    def check(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> list[checker.Finding]:
        """Returns the faults of this call, found by interpreting it on copies of the tensors.

        With a `target`, "DAV_2201" or "DAV_3510", also what Ascend PyPTO would refuse to compile for that chip.
        """
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        return variants.check(arguments._replace(tensors=[*map(computed, arguments.tensors)]), target)

    @with_short_tracebacks
    @subnormals.kept()
    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """Returns what the CPU backend makes of this call, by source line, or the Triton source. Nothing is run.

        `show` appends listings: "ir" and "schedule" (after each pass), "llvm", "assembly" and "triton".
        """
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        return Report(variants.explain(arguments, show))

    @with_short_tracebacks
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
        self._warm, self._warm_methods = warm_calls.refuse, {}

    def variants_for(self, form: CallForm) -> Variants:
        if (variants := self._variants.get(form)) is None:
            with _blaming_the_call():
                parameters = Parameters(self._function, self._definition, form)
            variants = Variants(self._function, parameters, self._groups, self.is_differentiable)
            variants = self._variants.setdefault(form, variants)
        return variants

    def _checked(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variants, Arguments]:
        variants = self.variants_for(form)
        with _blaming_the_call():
            arguments = variants.parameters.bind(args, kwargs)
            if arguments.tensors:
                variants.device_of(arguments.tensors)
        return variants, arguments


class BoundKernel:
    """A kernel that is a method, with its object, which is its first constant."""

    def __init__(self, kernel: JitKernel, instance: object) -> None:
        self._parts = kernel, instance  # Dynamo before torch 2.13 would take an attribute's kernel for a descriptor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kernel, instance = self._parts
        return kernel.call_on((instance, *args), kwargs)

    @property
    def kernel(self) -> JitKernel:
        return self._parts[0]

    @property
    def instance(self) -> object:
        return self._parts[1]

    @property
    def inlined(self) -> Callable[..., Any]:
        return types.MethodType(self.kernel.inlined, self.instance)

    @property
    def __code__(self) -> types.CodeType:
        """What `torch.export` asks a `forward` for, with its signature."""
        return cast(types.CodeType, self.kernel.inlined.__code__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inlined)

    def __getattr__(self, name: str) -> Any:
        if name in ("__copy__", "__deepcopy__"):  # which go by `__reduce__`
            raise AttributeError(name)
        member = getattr(self.kernel, name)
        if name == "export":
            return lambda folder, /, *args, **kwargs: member(folder, self.instance, *args, **kwargs)
        return functools.partial(member, self.instance) if name in ("check", "explain") else member

    def __reduce__(self) -> tuple[object, ...]:
        return BoundKernel, (self.kernel, self.instance)


@contextlib.contextmanager
def _blaming_the_call() -> Iterator[None]:
    """Adds the user's line to an error."""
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
eager.on_switch.append(_drop_launchers)
on_sweep.append(_drop_launchers)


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
    """Makes a function, a torch module or a method of one a kernel, compiled at its first call.

    `runtime_options` is read anew at each call. `new_ir` and `create_new_logical_tensor` choose between Ascend's front
    ends, and change no result here.
    """
    copied = {
        "host_options": host_options,
        "codegen_options": codegen_options,
        "pass_options": pass_options,
        "verify_options": verify_options,
        "debug_options": debug_options,
    }
    groups = {name: dict(group or {}) for name, group in copied.items()} | {"runtime_options": runtime_options or None}
    return functools.partial(_kernel_of, groups, new_ir) if func is None else _kernel_of(groups, new_ir, func)


def _kernel_of(groups: Groups, new_ir: bool, func: Any) -> JitKernel | BoundKernel:
    if isinstance(func, torch.nn.Module) or isinstance(getattr(func, "__self__", None), torch.nn.Module):
        return BoundKernel(JitKernel(cast(types.FunctionType, whole_modules.forward), groups), func)
    return JitKernel(func, groups, Definition(func, new_ir) if inspect.isfunction(func) else None)


def function(func: F | None = None, **_: object) -> Any:
    """Marks a helper. Any function that a kernel calls is inlined, marked or not."""
    if func is not None and not inspect.isfunction(func):
        type_error(f"frontend.function decorates a plain function, not {type(func).__name__}")
    if func is None:
        return function
    Definition(func)
    return func


def dynamic(name: str) -> SymbolicScalar:
    """Returns a name for a dynamic axis in annotations. In the kernel it is the size of the first axis that has it."""
    return SymbolicScalar(name)
