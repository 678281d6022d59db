"""What to write in place of the parts of torch that a kernel lacks."""

from __future__ import annotations

import difflib

from pypto.language import ops
from pypto.language.torch_spellings.table import SPELLINGS

_REMEDIES = {
    "nonzero argwhere masked_select masked_scatter masked_scatter_ unique unique_consecutive bincount": (
        "The data would decide its shape. Keep the shape, and mask with pypto.where or count with pypto.one_hot"
    ),
    "tolist numpy cpu cuda npu": "It has values only at run time. Store it in an output, or use pypto.debug_print",
    "data": "Use `detach()`",
    "fill_diagonal_": "Use masked_fill with `torch.diag_embed(x.new_ones(n)).bool()`",
    "backward grad requires_grad requires_grad_": "Write the gradient as a kernel, in a torch.autograd.Function",
    "rand_like randint_like uniform_ random_ bernoulli bernoulli_ exponential_ multinomial gumbel_softmax": (
        "A kernel has no random state. Draw with pypto.uniform, or pass in the noise"
    ),
    "randn_like normal normal_": "A kernel has no random state. Draw with pypto.normal, or pass in the noise",
    "stride is_contiguous as_strided storage_offset": "A kernel sees no strides. Use slices, permute or unfold",
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_": "Bind the name anew, as in `x = x.squeeze()`",
}


def remedy_for(name: str) -> str:
    for names, remedy in _REMEDIES.items():
        if name in names.split():
            return remedy
    public = vars(ops)["__all__"]
    nearest = difflib.get_close_matches(name, [*public, *SPELLINGS], n=1, cutoff=0.6)
    hint = "".join(f" The nearest is `{'pypto' if x in public else 'x'}.{x}`." for x in nearest)
    return f"Compute it outside the kernel, and pass the result as an argument.{hint}".removesuffix(".")
