"""Lets `import torch_npu` and `import torchair` find OpenPTO's stand-ins, even before `pypto` is imported.

`openpto.pth` runs this in every interpreter at start-up, so it imports nothing until a stand-in is asked for.
"""

import os
import sys

TYPE_CHECKING = False  # spares start-up the import of `typing`
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

NAMES = ("torch_npu", "torchair")
WITH_TORCH = "PYPTO_WITH_TORCH"  # set by `pypto run`, for the processes that its program starts


class StandInFinder:
    """Both finder and loader. It answers only for `NAMES`, and only when nobody else can."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        # The real `torch_npu` brings its own `torchair`.
        if name not in NAMES or is_probe() or real_torch_npu_exists() or _real_one_exists(name):
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, origin="openpto", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        """Ask for an ordinary module."""

    def exec_module(self, module: "ModuleType") -> None:
        from pypto.npu import stand_in

        stand_in.populate(module)


_FINDER = StandInFinder()


class TorchFinder:
    """Makes `import torch` import `pypto` too, and so bring `torch.npu`, as it does on Ascend."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        from importlib.machinery import PathFinder

        if not (spec := PathFinder.find_spec(name)) or not spec.loader:
            return None
        load = spec.loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            load(module)
            __import__("pypto")

        vars(spec.loader)["exec_module"] = exec_module
        return spec


def is_probe() -> bool:
    """Whether the search comes from `importlib.util.find_spec` rather than from an import.

    Libraries probe that way to choose a device. Seeing the stand-in, they would move CPU programs onto `npu`.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("importlib._bootstrap", "_frozen_importlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "importlib.util"


def real_torch_npu_exists() -> bool:
    return _real_one_exists("torch_npu")


def _real_one_exists(name: str) -> bool:
    """Whether some other module of that name is loaded, or known to another finder, even one later in line."""
    if (loaded := sys.modules.get(name)) is not None:
        return getattr(loaded, "__loader__", None) is not _FINDER
    others = (finder for finder in sys.meta_path if finder is not _FINDER and hasattr(finder, "find_spec"))
    return any(finder.find_spec(name, None) for finder in others)


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
        if os.environ.get(WITH_TORCH):
            sys.meta_path.insert(0, TorchFinder)
