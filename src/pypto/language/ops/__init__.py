"""The operations, a family a file."""

from pypto.language.ops import binary, indexing, operands
from pypto.language.ops.binary import (
    add,
    atan2,
    bitwise_and,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil_div,
    copysign,
    div,
    expand_exp_dif,
    floor_div,
    fmod,
    gcd,
    hypot,
    logical_and,
    maximum,
    minimum,
    mul,
    pow,
    remainder,
    sub,
)
from pypto.language.ops.comparison import eq, ge, greater, gt, le, lt, ne
from pypto.language.ops.conversion import cast, pack, unpack
from pypto.language.ops.convolution import conv
from pypto.language.ops.creation import arange, full, ones, zeros
from pypto.language.ops.gathering import gather, index_select
from pypto.language.ops.layout import (
    concat,
    deinterleave,
    expand_clone,
    fillpad,
    gathermask,
    interleave,
    pad,
    permute,
    transpose,
)
from pypto.language.ops.matrix import matmul, scaled_mm
from pypto.language.ops.movement import assemble, atomic_add, clone, reshape, unsqueeze, view
from pypto.language.ops.quantisation import dequantize, quant_mx, quantize
from pypto.language.ops.random import normal, uniform
from pypto.language.ops.reduction import amax, amin, argmax, argmin, cumprod, cumsum, prod, rms_norm, softmax, sum, var
from pypto.language.ops.scattering import (
    axpy_,
    index_add,
    index_add_,
    index_add__ub,
    index_add_ub,
    index_put_,
    scatter,
    scatter_,
    scatter_update,
)
from pypto.language.ops.selection import clip, one_hot, prelu, tril, triu, where
from pypto.language.ops.sorting import argsort, mrgsort, sort32, topk
from pypto.language.ops.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cbrt,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    log,
    log1p,
    log2,
    log10,
    reciprocal,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from pypto.language.ops.unary import (
    abs,
    bitwise_not,
    ceil,
    floor,
    isfinite,
    isnan,
    logical_not,
    lrelu,
    neg,
    relu,
    round,
    sign,
    signbit,
    trunc,
)

__all__ = [name for name, value in list(vars().items()) if callable(value)]
