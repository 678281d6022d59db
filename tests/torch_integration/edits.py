"""Random edits of a saved program: `python -m tests.torch_integration.edits COUNT FIRST_SEED`.

Each edited text gets a good checksum. It must then run, or raise one of OpenPTO's errors.
"""

import copy
import hashlib
import json
import random
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, Tensor
from pypto.torch_bridge import saved

n = pypto.frontend.dynamic("n")
ODDITIES = [None, True, -1, 0, 1, 2, 7, 2**50, 2**63, -(2**70), 0.5, "", 'a"\n', [], [[]], {}, {"list": []}]
ODDITIES += [{"const": x} for x in (-1, 0, 1, 5, 2**50, 2**64, "1")] + [{"entry": x} for x in (-1, 10**6, "0")]
ODDITIES += [{"DataType": each.name} for each in pypto.DataType] + [{"float": "7ff8000000000000"}]


@pypto.jit
def mixture(x: Tensor([n, 4], DT_FP32), ids: Tensor([n], DT_INT32), out: Tensor([DYNAMIC, 4])) -> Tensor([n, 4]):
    copied, total = Tensor(x.shape, DT_FP32), pypto.zeros(2, 4)
    copied[:] = x
    for row in pypto.loop(0, n, 2):
        tile = copied[row : row + 2]
        if ids[row] > 0:
            total = total + pypto.matmul(tile, x[0:4], DT_FP32)
        best, _ = pypto.topk(tile, 2)
        out[row:, :] = pypto.concat([best, best], 1) + pypto.sum(tile.cumsum(1), 1, True)
        result[row:, :] = total + pypto.cast(pypto.cast(x[ids[row : row + 2]], DT_INT32), DT_FP32)  # noqa: F821
    return result  # noqa: F821


def arguments():
    return [torch.linspace(-2, 3, 20).view(5, 4), torch.tensor([1, 0, 4, 2, 3], dtype=torch.int32), torch.zeros(5, 4)]


def original():
    """The JSON of `mixture`."""
    graph = make_fx(lambda *tensors: mixture(*tensors))(*arguments()).graph
    (text,) = (x for node in graph.nodes for x in node.args if isinstance(x, str) and x.startswith("openpto"))
    return json.loads(text.split(" ", 3)[3])


def with_checksum(body):
    return f"openpto 1 {hashlib.sha256(body.encode()).hexdigest()} {body}"


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def edited(content, seed):
    draw, content = random.Random(seed), copy.deepcopy(content)
    holder, key = draw.choice(places := list(_places(content)))
    alike = [other[name] for other, name in places if name == key and type(other[name]) is type(holder[key])]
    match draw.randrange(6), holder[key]:
        case 0, _:
            del holder[key]
        case 1, _:
            holder[key] = draw.choice(ODDITIES)
        case 2 | 3, int(number):
            holder[key] = number + draw.choice([-3, -2, -1, 1, 2, 1000])
        case 2, list(items) if items:
            items.insert(draw.randrange(len(items)), draw.choice(items))
        case _:
            holder[key] = copy.deepcopy(draw.choice(alike))
    return with_checksum(json.dumps(content))


def outcome(text):
    try:
        saved.load(text).call(arguments())
    except pypto.error.PyptoGeneralError as error:
        return error
    return None


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:])
    content = original()
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)
        print(str(outcome(edited(content, seed)) or "ran").replace("\n", " "))
