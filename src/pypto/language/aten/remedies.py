"""What to do in place of each torch function that a kernel refuses."""

from __future__ import annotations

_REMEDIES = {
    "nonzero argwhere masked_select unique unique_consecutive bincount": (
        "The data would decide its shape. Keep the shape, and mask with pypto.where or count with pypto.one_hot"
    ),
    "numpy": "It has values only at run time. Use an output, pypto.debug_print, or numpy.asarray in eager mode",
    "_local_scalar_dense": "Torch would read a tensor's element, which has a value only at run time. Pass a number",
    "is_leaf retain_grad retains_grad output_nr is_inference get_device is_pinned pin_memory is_set_to record_stream": (
        "Only a tensor outside the kernel has it"
    ),
    "backward grad requires_grad requires_grad_": "Write the gradient as a kernel, in a torch.autograd.Function",
    "poisson binomial _standard_gamma _sample_dirichlet": "Draw the numbers outside the kernel, and pass them in",
    "stride is_contiguous as_strided as_strided_ as_strided_copy as_strided_scatter storage_offset": (
        "A kernel sees no strides. Use slices, permute or unfold"
    ),
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_": "Bind the name anew, as in `x = x.squeeze()`",
}
# Of functions that work with other arguments.
_FOR_SOME_CALLS = {"repeat_interleave": "The data would decide its shape. Give `output_size`, or an int as `repeats`"}


def is_refused(name: str) -> bool:
    return any(name in names.split() for names in _REMEDIES)


def remedy_for(name: str) -> str:
    found = (remedy for names, remedy in (_REMEDIES | _FOR_SOME_CALLS).items() if name in names.split())
    return next(found, "Compute it outside the kernel, and pass the result as an argument")
