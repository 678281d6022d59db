"""Contractions of vectors and matrices, of any rank. Each is one matmul, summed in FP32 and rounded once."""

from __future__ import annotations

import functools
import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pypto.error import value_error
from pypto.ir.dtype import INT8, INT32, DataType
from pypto.ir.expr import as_expr
from pypto.ir.extents import Size
from pypto.language import ops
from pypto.language.ops.operands import NUMBER, Scalar, axis_of, is_float, scalar_operand, truncated
from pypto.language.padding import require_same_length
from pypto.language.recording import agree
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_size
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded
from pypto.language.torch_spellings.arguments import Arguments, listed, tensors_in
from pypto.language.torch_spellings.arithmetic import add
from pypto.language.torch_spellings.empties import has_empty_axis, sizes_of
from pypto.language.torch_spellings.pieces import is_at_most
from pypto.language.torch_spellings.promotion import converted, elementwise, working
from pypto.language.torch_spellings.rearranging import diagonal, roll
from pypto.language.torch_spellings.reductions import total
from pypto.language.torch_spellings.requirements import require_broadcast_to, same_shape
from pypto.language.torch_spellings.rules import always, at_least
from pypto.language.torch_spellings.shapes import flatten, reshape, squeeze, transposed_matrix, with_rank
from pypto.language.torch_spellings.table import spelling

_MOST_AXES = 4  # that `ops.matmul` takes


_contraction = functools.partial(spelling, empty="any")


def _contracts_vectors(given: Arguments) -> bool:
    return [*map(ndim, tensors_in(given.values()))][:2] in ([1, 1], [0, 0])


def _unflattened(x: Tensor, like: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Reshapes `x` to the extents and valid extents of these axes of other tensors."""
    shape, valid = [sizes_of(each)[axis] for each, axis in like], [each.valid_shape[axis] for each, axis in like]
    return reshape(x, shape) if has_empty_axis(shape) else ops.reshape(x, shape or [1], valid_shape=valid)


def accumulated(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, not yet rounded."""
    require_tensor(a, "the first operand")
    NUMBER.of(b, "the second operand of a matmul")
    if has_empty_axis(sizes_of(a)[-1:]) != has_empty_axis(sizes_of(b)[-2:][:1]):
        value_error(f"the shapes {sizes_of(a)} and {sizes_of(b)} cannot be multiplied")
    if b.dim == 1:
        return squeeze(accumulated(a, ops.unsqueeze(b, -1)), -1)
    if a.dim == 1:
        return squeeze(accumulated(ops.unsqueeze(a, 0), b), -2)
    left, right = rounded(a), rounded(b)
    for axis, other in [(-1, -2), *((axis, axis) for axis in range(-min(a.dim, b.dim), -2))]:
        if left.shape[axis] == right.shape[other] > 1:
            require_same_length(left, axis, right, other)
    if b.dtype.is_int and b.dtype is not INT8:  # which the IR's matmul does not take
        if a.dtype is not b.dtype or not same_shape(sizes_of(a)[-1:], sizes_of(b)[-2:-1]):
            value_error(f"{a.dtype.label}{a.shape} and {b.dtype.label}{b.shape} cannot be multiplied")
        return ops.sum(elementwise(ops.mul, ops.unsqueeze(a, -1), ops.unsqueeze(b, -3)), -2)
    if a.dim > b.dim == 2:  # one tall matmul is quicker than a batch of short ones
        rows = accumulated(flatten(a, 0, -2), b)
        return _unflattened(rows, [*((a, axis) for axis in range(a.dim - 1)), (b, -1)])
    a, b = with_rank(a, b.dim), with_rank(b, a.dim)
    if a.dim > _MOST_AXES:
        leaders = [(b if sizes_of(a)[axis] == 1 else a, axis) for axis in range(a.dim - 2)]
        batch = [x.shape[axis] for x, axis in leaders]
        products = accumulated(*(flatten(_spread(x, batch, leaders), 0, -3) for x in (a, b)))
        return _unflattened(products, [*leaders, (a, -2), (b, -1)])
    return ops.matmul(a, b, INT32 if b.dtype is INT8 else working(b.dtype))


def _spread(x: Tensor, batch: Sequence[SymInt], leaders: Sequence[tuple[Tensor, int]]) -> Tensor:
    valid = [*(each.valid_shape[axis] for each, axis in leaders), *x.valid_shape[len(batch) :]]
    return ops.expand_clone(x, [*batch, *x.shape[len(batch) :]], valid_shape=valid)


@_contraction(
    "matmul",
    ranks={"input": at_least(1), "other": at_least(1)},
    one_dtype="input out",
    zero_dim=_contracts_vectors,
    functions=[torch.matmul, torch.linalg.matmul],
)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return converted(accumulated(input, other), input.dtype)


def _require_one_batch(a: Tensor, b: Tensor) -> None:
    if sizes_of(a)[:-2] != sizes_of(b)[:-2]:
        value_error(f"the batches of {sizes_of(a)} and {sizes_of(b)} differ. Only `@` broadcasts them")


@_contraction("mm", ranks={"input": [2], "mat2": [2]})
@_contraction("bmm", ranks={"input": [3], "mat2": [3]})
def mm(input: Tensor, mat2: Tensor, out_dtype: DataType | None = None) -> Tensor:
    _require_one_batch(input, mat2)
    return converted(accumulated(input, mat2), out_dtype or input.dtype)


@_contraction(
    "linear", ranks={"input": at_least(1), "weight": [1, 2]}, one_dtype="input bias", zero_dim=_contracts_vectors
)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = accumulated(input, ops.transpose(weight, 0, -1))
    require_broadcast_to(product, bias=bias)
    return converted(product if bias is None else add(product, bias), input.dtype)


@_contraction("addmv", ranks={"mat1": [2], "mat2": [1]}, one_dtype="input mat1")
@_contraction("addmm", ranks={"mat1": [2], "mat2": [2]}, one_dtype="input mat1")
@_contraction("baddbmm", ranks={"mat1": [3], "mat2": [3]}, one_dtype="input mat1")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    _require_one_batch(mat1, mat2)
    if input.dtype.is_int:
        alpha, beta = (truncated(each) if is_float(scalar_operand(each)) else each for each in (alpha, beta))
    product = accumulated(mat1, mat2)
    product = product if isinstance(alpha, int | float) and alpha == 1 else product * alpha
    require_broadcast_to(product, input=input)
    is_ignored = isinstance(beta, int | float) and beta == 0  # with any NaN in it
    return converted(product if is_ignored else add(product, input, alpha=beta), input.dtype)


@_contraction("dot vdot", ranks={"input": [1], "tensor": [1]}, one_dtype="input tensor", zero_dim=always)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    if input.dim != 1 or not same_shape(sizes_of(input), sizes_of(tensor)):
        value_error(f"dot takes two vectors of one length, got {input.shape} and {tensor.shape}")
    return elementwise(lambda a, b: ops.sum(a * b, 0), input, tensor)


def _first_axis_of_3(x: Tensor) -> int:
    return next((axis for axis, size in enumerate(sizes_of(x)) if is_at_most(size, 3) and is_at_most(3, size)), 0)


@spelling("cross", one_dtype="input other")
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    axis = axis_of(_first_axis_of_3(input) if dim is None else dim, input.dim)
    if input.dim != other.dim or not same_shape([sizes_of(input)[axis], sizes_of(other)[axis]], [3, 3]):
        value_error(f"a cross product needs operands of one rank with an axis of 3, got {input.shape}, {other.shape}")
    return elementwise(lambda a, b: roll(a * roll(b, -1, axis) - roll(a, -1, axis) * b, -1, axis), input, other)


class Factor(NamedTuple):
    """An operand of `einsum`, and a letter for each of its axes. With none, it has one element."""

    tensor: Tensor
    letters: str

    def axis(self, letter: str) -> tuple[Tensor, int]:
        return self.tensor, self.letters.index(letter)

    def extent(self, letter: str) -> Size:
        return to_size(self.tensor.shape[self.letters.index(letter)], "an extent")

    def is_all_valid(self, letter: str) -> bool:
        return rounded(self.tensor).valid[self.letters.index(letter)] == as_expr(self.extent(letter))

    def arranged(self, letters: str) -> Tensor:
        return ops.permute(self.tensor, [self.letters.index(each) for each in letters] or [0])

    def keeping(self, wanted: str) -> Factor:
        """Takes the diagonal of a letter that comes twice, and sums over those that are not wanted."""
        for letter in self.letters:
            first, last = self.letters.index(letter), self.letters.rindex(letter)
            if first != last:
                if len(extents := {sizes_of(self.tensor)[axis] for axis in (first, last)}) > 1:
                    value_error(f"the axes that share the letter '{letter}' have the extents {sorted(extents)}")
                rest = "".join(each for axis, each in enumerate(self.letters) if axis not in (first, last))
                return Factor(diagonal(self.tensor, 0, first, last), rest + letter).keeping(wanted)
        summed = [axis for axis, letter in enumerate(self.letters) if letter not in wanted]
        kept = "".join(letter for letter in self.letters if letter in wanted)
        return Factor(total(self.tensor, summed), kept) if summed else self

    def grouped(self, leaders: dict[str, Factor], *groups: str) -> Tensor:
        """Returns the tensor with one axis for each group of letters, broadcast to the leaders' extents."""
        letters = "".join(groups)
        x = self.arranged(letters)
        x = _spread(x, [leaders[each].extent(each) for each in letters], [leaders[each].axis(each) for each in letters])
        return reshape(x, [math.prod(leaders[each].extent(each) for each in group) for group in groups])


def _contracted(a: Factor, b: Factor, wanted: str) -> Factor:
    a, b = a.keeping(wanted + b.letters), b.keeping(wanted + a.letters)
    shared = [letter for letter in a.letters if letter in b.letters]
    if any(1 not in (a.extent(each), b.extent(each)) and not agree(a.extent(each), b.extent(each)) for each in shared):
        value_error(f"the shapes {a.tensor.shape} and {b.tensor.shape} do not fit '{a.letters}' and '{b.letters}'")
    for letter in (each for each in shared if a.extent(each) == b.extent(each) > 1):
        require_same_length(rounded(a.tensor), a.letters.index(letter), rounded(b.tensor), b.letters.index(letter))
    leaders = dict.fromkeys(b.letters, b) | dict.fromkeys(a.letters, a)
    leaders |= {
        letter: b for letter in shared if a.extent(letter) == 1 or (b.extent(letter) > 1 and a.is_all_valid(letter))
    }
    batch, depth = ("".join(each for each in shared if (each in wanted) is is_kept) for is_kept in (True, False))
    rows, columns = ("".join(each for each in x.letters if each not in shared) for x in (a, b))
    left, right = a.grouped(leaders, batch, rows, depth), b.grouped(leaders, batch, depth, columns)
    if depth and left.dtype.is_float:
        product = matmul(left, right)
    else:
        product = elementwise(lambda x, y: ops.sum(x * y, 2), ops.unsqueeze(left, -1), ops.unsqueeze(right, 1))
    letters = batch + rows + columns
    return Factor(_unflattened(product, [leaders[each].axis(each) for each in letters]), letters)


def _terms(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Factor], str]:
    """Returns the factors and the letters of the result, with spare letters in the place of `...`."""
    terms, arrow, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    factors = [
        Factor(x, term.replace("...", spare[: max(ndim(x) - len(term) + 3, 0)][::-1]))
        for x, term in zip(tensors, terms.split(","), strict=False)
    ]
    counts = Counter("".join(each.letters for each in factors))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1 and letter not in spare))
    output = output.replace("...", "".join(letter for letter in spare[::-1] if letter in counts))
    fits = all(ndim(x) == len(letters) for x, letters in factors)
    if not fits or len(tensors) != terms.count(",") + 1 or not Counter(output) <= Counter(counts.keys()):
        value_error(f"'{equation}' does not fit operands of shapes {[each.shape for each in tensors]}")
    return factors, output


def sums_products(equation: object, operands: Sequence[Any]) -> bool:
    """Returns whether torch computes an einsum with a matmul: whether it sums over an axis that two operands have."""
    if not isinstance(equation, str) or not all(isinstance(each, Tensor) for each in operands):
        return False
    factors, output = _terms(equation, operands)
    axes = ({letter for letter, size in zip(letters, sizes_of(x), strict=False) if size != 1} for x, letters in factors)
    return any(
        count > 1 and letter not in output for letter, count in Counter(x for each in axes for x in each).items()
    )


@_contraction("einsum", zero_dim=lambda given: not _terms(given["equation"], listed(*given["operands"]))[1])
def einsum(equation: str, *operands: Any) -> Tensor:
    """Contracts the operands from left to right."""
    tensors = [require_tensor(each, "an operand of einsum") for each in listed(*operands)]
    (result, *rest), output = _terms(equation, tensors)
    while rest:
        factor, *rest = rest
        result = _contracted(result, factor, output + "".join(each.letters for each in rest))
    return result.keeping(output).arranged(output)


def _paired_axes(dims: int | Sequence[Sequence[int]]) -> tuple[Sequence[int], Sequence[int]]:
    """Returns the axes of each operand that `tensordot` sums over."""
    pair = ([*range(-dims, 0)], [*range(dims)]) if isinstance(dims, int) else dims
    is_paired = isinstance(pair, Sequence) and len(pair) == 2 and len(listed(pair[0])) == len(listed(pair[1]))
    if not is_paired or (isinstance(dims, int) and dims < 0):
        value_error(f"dims must be a count of axes, or two lists of as many axes, got {dims}")
    return listed(pair[0]), listed(pair[1])


def _pairs_every_axis(given: Arguments) -> bool:
    return ndim(given["a"]) + ndim(given["b"]) == 2 * len(_paired_axes(given["dims"])[0])


@_contraction("tensordot", one_dtype="a b", zero_dim=_pairs_every_axis)
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    left, right = (
        [axis_of(axis, ndim(x)) for axis in axes] for x, axes in zip((a, b), _paired_axes(dims), strict=True)
    )
    if len({*left}) < len(left) or len({*right}) < len(right):
        value_error(f"dims must name each axis at most once, got {dims}")
    first, second = string.ascii_lowercase[: ndim(a)], list(string.ascii_uppercase[: ndim(b)])
    for mine, theirs in zip(left, right, strict=True):
        second[theirs] = first[mine]
    kept = [letter for letter in (*first, *second) if (letter in first) != (letter in second)]
    return einsum(f"{first},{''.join(second)}->{''.join(kept)}", a, b)


@_contraction("inner", zero_dim=_contracts_vectors)
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not ndim(input) or not ndim(other):
        return elementwise(ops.mul, input, other)
    return matmul(input, other if other.dim == 1 else transposed_matrix(other))


@_contraction("mv", ranks={"input": [2], "vec": [1]}, one_dtype="input out")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return matmul(input, vec)


@spelling("outer ger", ranks={"input": [1], "vec2": [1]})
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return elementwise(ops.mul, ops.unsqueeze(input, -1), vec2)


@spelling("linalg_cross", one_dtype="input other", functions=[torch.linalg.cross])
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return cross(input, other, dim)
