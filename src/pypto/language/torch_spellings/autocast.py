"""`torch.autocast`: which operators take their operands in 16 bits, in FP32 or in the widest dtype among them.

The lists are torch's, by ATen's names. They also have each spelling that torch makes of listed operators.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypto.error import runtime_error
from pypto.ir.dtype import FLOATS, FP32, FP64, DataType
from pypto.language import recording
from pypto.language.tensor.declaration import Placement
from pypto.language.tensor.known import KnownValues, leaves
from pypto.language.tensor.tensor import Tensor, ndim
from pypto.language.torch_spellings.arguments import Arguments, bind, listed, tensors_in
from pypto.language.torch_spellings.linear_algebra import sums_products
from pypto.language.torch_spellings.promotion import converted
from pypto.language.torch_spellings.table import SPELLINGS
from pypto.runtime import torch_internals
from pypto.runtime.dtypes import dtype_from

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_MATMULS = f"{_CONVOLUTIONS} addmm baddbmm bmm einsum linear matmul mm scaled_dot_product_attention"
_LOSSES = "cross_entropy cross_entropy_loss l1_loss mse_loss nll_loss"
_MORE_LOSSES = """
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div margin_ranking_loss
    multi_margin_loss multilabel_margin_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss
    triplet_margin_loss
"""
_NARROWED = {
    "cpu": f"{_MATMULS} _addmm_activation addbmm conv_tbc inner linalg_vecdot prelu tensordot",
    "cuda": f"""
        {_MATMULS} _convolution addbmm addmv addr chain_matmul conv_tbc convolution gru_cell linalg_multi_dot
        linalg_vecdot lstm_cell mv prelu rnn_relu_cell rnn_tanh_cell
    """,
    "npu": f"{_MATMULS} inner mv tensordot",
}
_WIDENED = {
    "cpu": f"""
        {_LOSSES} {_MORE_LOSSES} adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy cdist cholesky
        cholesky_inverse cholesky_solve ctc_loss fake_quantize_per_tensor_affine fractional_max_pool2d
        fractional_max_pool3d grid_sampler grid_sampler_2d grid_sampler_3d inverse linalg_cholesky linalg_cholesky_ex
        linalg_inv linalg_inv_ex linalg_solve max_pool3d max_unpool2d max_unpool3d multilabel_margin_loss_forward
        nanquantile pad prod quantile reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
        replication_pad3d trace triangular_solve
    """,
    "cuda": f"""
        {_LOSSES} {_MORE_LOSSES} __rtruediv__ _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d acos arccos arcsin asin cdist cosh cosine_similarity cumprod
        cumsum dist erfinv exp expm1 frobenius_norm group_norm layer_norm linalg_matrix_norm linalg_norm
        linalg_vector_norm log log10 log1p log2 log_softmax logsumexp native_layer_norm norm normalize nuclear_norm
        pdist pow prod reciprocal renorm rsqrt sinh softmax softmin softplus square sum tan upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d {"rms_norm" if torch_internals.has_autocast_rule("rms_norm", "CUDA") else ""}
    """,
    "npu": f"""
        {_LOSSES} binary_cross_entropy_with_logits cosine_similarity cumsum exp gaussian_nll_loss group_norm kl_div
        layer_norm ldexp log log_softmax pow softmax softmin square sum
    """,
}
_PROMOTED = {
    "cpu": "cat index_copy stack",
    "cuda": "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put inner scatter_add tensordot vdot",
}
_POLICIES = {
    (device, name): policy
    for policy, lists in (("narrow", _NARROWED), ("widen", _WIDENED), ("promote", _PROMOTED))
    for device, names in lists.items()
    for name in names.split()
}
_LISTED = {name for _, name in _POLICIES}


def _pads_by_a_listed_operator(
    _: object, pad: Sequence[int], mode: str = "constant", *__: object, **___: object
) -> bool:
    return mode == "replicate" or (mode == "reflect" and len(pad) < 6)


def _keeps_an_axis(name: str, *args: Any, out: None = None, **kwargs: Any) -> bool:
    given = bind(SPELLINGS[name].compute, args, kwargs)
    return given is not None and all(map(ndim, tensors_in(args))) and not SPELLINGS[name].zero_dim(given)


# The spellings that come to a listed operator only for some arguments. On a GPU, `einsum` is itself listed.
_CONDITIONS: dict[tuple[str, str], Callable[..., object]] = {
    ("cpu", "pad"): _pads_by_a_listed_operator,
    ("cpu", "einsum"): lambda equation, *operands: sums_products(equation, listed(*operands)),
    **{(device, x): functools.partial(_keeps_an_axis, x) for device in ("cpu", "npu") for x in ("inner", "tensordot")},
}


class AutocastMode(NamedTuple):
    """A type of device, and the 16-bit dtype if autocast is on for it."""

    device: str = "cpu"
    dtype: torch.dtype | None = None

    @classmethod
    def on(cls, device: torch.device) -> AutocastMode:
        """Returns the mode that this thread is in."""
        is_on = (kind := device.type) in _NARROWED and torch.is_autocast_enabled(kind)
        return cls(kind, torch.get_autocast_dtype(kind) if is_on else None)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before = torch.is_autocast_enabled(self.device), torch.get_autocast_dtype(self.device)
        try:
            torch.set_autocast_enabled(self.device, self.dtype is not None)
            torch.set_autocast_dtype(self.device, self.dtype or before[1])
            yield
        finally:
            torch.set_autocast_enabled(self.device, before[0])
            torch.set_autocast_dtype(self.device, before[1])

    def has_rule_for(self, name: str) -> bool:
        """Whether an operator goes by the mode. If so, so does the program that is being recorded."""
        is_listed = (self.device, name) in _POLICIES or (self.device, name) == ("cuda", "binary_cross_entropy")
        recording.current().state(Autocasting).matters |= is_listed
        return is_listed and self.dtype is not None

    def applied(self, name: str, args: Sequence[Any], kwargs: Arguments) -> tuple[Sequence[Any], Arguments]:
        """Returns an operator's arguments, converted as torch would convert them."""
        if not self.has_rule_for(name) or kwargs.get("out") is not None:
            return args, kwargs
        if (policy := _POLICIES.get((self.device, name))) is None:
            runtime_error(f"as in torch, `{name}` is unsafe under autocast. Use `{name}_with_logits`")
        found = {each.dtype for each in tensors_in([*args, *kwargs.values()]) if _is_eligible(each)}
        is_typed = any(isinstance(each, torch.dtype | DataType) for each in leaves((args, kwargs)))
        if is_typed or not found or not _CONDITIONS.get((self.device, name), lambda *_, **__: True)(*args, **kwargs):
            return args, kwargs
        assert self.dtype
        low = dtype_from(self.dtype)
        dtype = low if policy == "narrow" or (policy == "promote" and found == {low}) else FP32
        recording.current().state(KnownValues).unrepeatable += 1
        recording.current().state(Autocasting).has_applied = True

        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(convert, value))
            return _like(converted(value, dtype), value) if _is_eligible(value) else value

        return convert((*args,)), {key: convert(each) for key, each in kwargs.items()}


class Autocasting:
    """One trace's state: whether its program would differ in another mode, and whether an operand was converted."""

    matters = has_applied = False


def mode_in_force() -> AutocastMode:
    return AutocastMode.on(recording.current().state(Placement).device)


def applied(name: str, args: Sequence[Any], kwargs: Arguments) -> tuple[Sequence[Any], Arguments]:
    """Returns an operator's arguments, converted for the mode that is in force."""
    return mode_in_force().applied(name, args, kwargs) if name in _LISTED else (args, kwargs)


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS - {FP64}


def _like(result: Tensor, source: Tensor) -> Tensor:
    result.declared.zero_dim = source.declared.zero_dim
    return result
