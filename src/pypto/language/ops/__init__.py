"""The operations, a family a file. A function of these families that is marked `@operation` is `pypto.<name>`."""

from typing import TYPE_CHECKING

from pypto.language.ops import binary, elements, indexing, operands
from pypto.language.ops.binary import *
from pypto.language.ops.comparison import *
from pypto.language.ops.conversion import *
from pypto.language.ops.convolution import *
from pypto.language.ops.creation import *
from pypto.language.ops.gathering import *
from pypto.language.ops.layout import *
from pypto.language.ops.matrix import *
from pypto.language.ops.movement import *
from pypto.language.ops.quantisation import *
from pypto.language.ops.random import *
from pypto.language.ops.reduction import *
from pypto.language.ops.scattering import *
from pypto.language.ops.selection import *
from pypto.language.ops.sorting import *
from pypto.language.ops.transcendental import *
from pypto.language.ops.unary import *

_REACHED_OTHERWISE = {"quotient", "transposed_batchmatmul"}  # as the `/` operator, and through `pypto.experimental`

if not TYPE_CHECKING:  # a type checker cannot read a computed list, and takes every name without one
    __all__ = sorted(operands.OPERATION_NAMES.intersection(dir()) - _REACHED_OTHERWISE)
