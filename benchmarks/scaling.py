"""Each workload's inputs at ten times the work, by repeating its independent part."""

import torch

TIMES = 10


def enlarged(name, inputs):
    def repeated(*positions):
        return tuple(torch.cat([x] * TIMES) if n in positions else x for n, x in enumerate(inputs))

    if name == "flash_attention":
        starts = torch.cat([inputs[3][:1], inputs[3].diff().repeat(TIMES).cumsum(0)]).int()
        return *repeated(0, 1, 2)[:3], starts
    if name == "paged_decode":
        q, k, v, table, lengths = repeated(0, 1, 2, 3, 4)
        copies = torch.arange(TIMES).repeat_interleave(len(inputs[3]))[:, None]
        return q, k, v, (table + copies * inputs[3].numel()).int(), lengths
    rows = {"swiglu": (0, 1), "add_rms_norm": (0, 1), "rope": (0, 1, 2), "linear_w8a8": (0, 2)}
    return repeated(*rows.get(name, (0,)))
