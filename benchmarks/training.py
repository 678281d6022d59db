"""A forward and a backward pass: our derived gradients beside autograd's."""

import functools
import statistics

import torch

import pypto
from benchmarks import timing
from benchmarks.checking import check
from benchmarks.first_call import as_tuple
from benchmarks.tables import ms, table
from benchmarks.workloads import attend
from examples import flash_attention_backward as example
from examples.flash_attention_backward import BLOCK, Activations, load_block

TRAINED = ("swiglu", "softmax", "layer_norm", "rope", "ffn", "flash_attention")


def steps(workload):
    """For ours and for a reference, a call that gives the gradients of all the float inputs."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in workload.inputs()]
    leaves, kernel = [x for x in inputs if x.requires_grad], pypto.differentiable(workload.kernel)
    given = [torch.randn_like(x) if x.is_floating_point() else x for x in as_tuple(workload.reference(*inputs))]

    def forward(*inputs):
        outputs = [torch.empty(x.shape, dtype=x.dtype) for x in given]
        kernel(*inputs, *outputs)
        return tuple(outputs)

    def step(forward):
        pairs = [(x, g) for x, g in zip(as_tuple(forward(*inputs)), given, strict=True) if x.is_floating_point()]
        outputs, gradients = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, gradients)

    return functools.partial(step, forward), step


def row(workload, options, ratios):
    ours, step = steps(workload)
    peers = {"eager": functools.partial(step, workload.reference)}
    check(workload.name, ours(), peers["eager"](), workload.tolerance)
    if options.compile:
        torch.compiler.reset()
        peers["compile"] = functools.partial(step, torch.compile(workload.reference))
    times = timing.race({"ours": ours, **peers}, options.rounds)
    ratios.append(min(times[name] for name in peers) / times["ours"])
    return workload.name, *(ms(times.get(name)) for name in ("ours", "eager", "compile")), f"**{ratios[-1]:.2f}**"


@pypto.differentiable
@pypto.frontend.jit
def attention(query: Activations, key: Activations, value: Activations, starts: pypto.Tensor, out: Activations):
    """The forward pass that the example's hand-written backward pass belongs to."""
    tokens, heads, dim = query.shape
    query, key, value, out = (pypto.reshape(x, [tokens, heads * dim], inplace=True) for x in (query, key, value, out))
    for b in pypto.loop(starts.shape[0] - 1):
        start, end = starts[b], starts[b + 1]
        for h in pypto.loop(heads):
            for i in pypto.loop(start, end, BLOCK):
                q = load_block(query, i, end, h, dim)
                top, weight, acc = (pypto.tensor([BLOCK, width], pypto.DT_FP32) for width in (1, 1, dim))
                for j in pypto.loop(start, end, BLOCK):
                    attend(q, load_block(key, j, end, h, dim), load_block(value, j, end, h, dim), j, top, weight, acc)
                pypto.assemble(pypto.cast(acc / weight, out.dtype), [i, h * dim], out)


def beside_hand_written(options):
    given = *leaves, _, d_out, _, starts = example.make_inputs(small=False)
    leaves = [x.clone().requires_grad_() for x in leaves]
    attention(*leaves, starts, out := torch.empty_like(d_out))
    derived = functools.partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
    check("attention", [x.float() for x in derived()], example.reference(*given), example.TOLERANCE)
    times = timing.race({"derived": derived, "hand-written": lambda: example.run(*given)}, options.rounds)
    print(f"BF16 attention, backward only: {', '.join(f'{name} {ms(each)} ms' for name, each in times.items())}.")


def report(workloads, options):
    ratios, header = [], ["Workload", "OpenPTO", "Eager", "torch.compile", "Speed-up"]
    table("Forward and backward, in ms", header, (row(each, options, ratios) for each in workloads))
    print(f"\nGeometric mean against the faster peer: {statistics.geometric_mean(ratios):.2f} times.")
    if any(each.name == "flash_attention" for each in workloads):
        beside_hand_written(options)
