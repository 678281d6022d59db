"""The rules that many spellings share. Each is a value for a field of `TorchSpelling`."""

from __future__ import annotations

from collections.abc import Callable

from pypto.ir.nodes import MAX_RANK
from pypto.language import padding, tiles
from pypto.language.tensor.sizes import NoSizes
from pypto.language.tensor.tensor import Tensor, ndim, rounded
from pypto.language.torch_spellings.arguments import Arguments, listed, tensors_in


def at_least(rank: int) -> range:
    return range(rank, MAX_RANK + 1)


def counts_elements(tensor: Tensor) -> Tensor:
    """Trims an operand whose elements are counted. The call raises if padding lies between them."""
    data = padding.trimmed(tile := tensor.storage.read())
    return tensor if data is tile else Tensor.of(data, tensor.dtype)


def moves_elements(tensor: Tensor) -> Tensor:
    """Trims an operand whose elements are only moved. Any padding between them moves along with them."""
    ends = padding.data_extents(tile := rounded(tensor))
    return tensor if ends == tile.valid else Tensor.view_of(tiles.expand(tile, tile.shape, ends), tensor, tile)


def always(_: Arguments) -> bool:
    return True


def never(_: Arguments) -> bool:
    return False


def all_are_zero_dim(given: Arguments) -> bool:
    return not any(map(ndim, tensors_in(given.values())))


def like(parameter: str) -> Callable[[Arguments], bool]:
    """Returns the rule of a result that has the rank of one operand."""
    return lambda given: not any(map(ndim, tensors_in([given[parameter]])))


def reduces_every_axis(given: Arguments) -> bool:
    dim, rank = given["dim"], max(map(ndim, tensors_in(given.values())))
    if not rank or given.get("keepdim") or tensors_in([dim, given.get("other")]):
        return not rank
    return dim is None or isinstance(dim, bool) or len(listed(dim)) in (0, rank)


def no_sizes_in(*parameters: str) -> Callable[[Arguments], bool]:
    """Returns the rule of a result whose shape is given in one of `parameters`."""

    def rule(given: Arguments) -> bool:
        sizes = [given[name] for name in parameters]
        is_borrowed = any(isinstance(x, NoSizes) for each in sizes for x in (each, *listed(each)))
        return is_borrowed or not any(listed(*listed(each)) for each in sizes)

    return rule
