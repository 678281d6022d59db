"""The device's random numbers: one generator for all indices, apart from the CPU's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from pypto.npu import devices, internals
from pypto.npu.devices import DeviceLike

# `torch.manual_seed` gives the CPU and the device one seed. Unsalted, they would draw the same numbers.
_SALT = 0x9E3779B9

generator = torch.Generator()


def manual_seed(seed: int) -> None:
    generator.manual_seed(int(seed) ^ _SALT)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return generator.initial_seed() ^ _SALT


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    devices.index_of(device)
    return generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    devices.index_of(device)
    generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(devices.COUNT)]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Sets the one generator to the current device's state, or to the last of fewer."""
    *_, state = itertools.islice(new_states, devices.current_device() + 1)
    set_rng_state(state)


def patch_generator() -> None:
    """Make `torch.Generator("npu")` give a CPU generator, which is what the device's operators take."""
    original: Any = torch.Generator

    # The class is immutable, so a subclass takes its name, and passes for it in type tests.
    class Metaclass(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device", "cpu")
            if device is not None and torch.device(device).type == "npu":
                return original()
            return original(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is replacement else cls in type(instance).__mro__

    replacement = Metaclass("Generator", (original,), {"__module__": "torch", "__doc__": original.__doc__})
    internals.replace_generator_class(replacement)


manual_seed(torch.initial_seed())  # the program may have seeded torch already
