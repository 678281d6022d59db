"""Two ranks whose only network is a virtual cable between them, as if on two hosts."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.ranks import DEADLINE

EXAMPLES = Path(__file__).parents[2] / "examples" / "distributed"
CABLE = "cable"  # the name of the veth pair's end in either namespace
ADDRESSES = ["192.0.2.1", "192.0.2.2"]

# Each rank has so many rows that all the other traffic could not be mistaken for them.
ROWS, DEPTH = 4096, 512
PAYLOAD = ROWS * DEPTH * 2  # bytes
PROGRAM = f"""
import job, torch
from all_gather_matmul import reference, roundings, run

def make_inputs(size, small):
    torch.manual_seed(0)
    return [(torch.randn({ROWS}, {DEPTH}).bfloat16(), torch.randn(16, {DEPTH}).bfloat16()) for _ in range(size)]

job.main(make_inputs, run, reference, roundings)
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """The names of two new network namespaces, joined by a veth pair that is removed with them."""
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs the `ip` command")
    first, second = names = [f"pypto-{secrets.token_hex(6)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-netns", first, "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", second)
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"cannot make joined network namespaces: {refusal.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-netns", name, "address", "add", f"{address}/30", "dev", CABLE)
            ip("-netns", name, "link", "set", CABLE, "up")
            ip("-netns", name, "link", "set", "lo", "up")  # by which the first rank reaches its own address
        yield names


def bytes_sent(host):
    (link,) = json.loads(ip("-netns", host, "-json", "-statistics", "link", "show", CABLE))
    return link["stats64"]["tx"]["bytes"]


def run_on_each(hosts, program):
    """What each rank prints."""
    job = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": str(len(hosts)), "LOCAL_RANK": "0"}
    env = os.environ | job | {"PYPTO_SHARED_MEMORY": "0", "GLOO_SOCKET_IFNAME": CABLE}
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-c", program]
            process = subprocess.Popen(
                command, cwd=EXAMPLES, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True
            )
            ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        printed = [process.communicate(timeout=DEADLINE)[0].strip() for process in ranks]
    assert [process.returncode for process in ranks] == [0] * len(hosts)
    return printed


@pytest.mark.slow
def test_gathered_rows_cross_the_cable_once(hosts, npu):
    assert run_on_each(hosts, PROGRAM) == [f"rank {rank} of 2 agrees with PyTorch" for rank in range(2)]
    for host in hosts:
        assert PAYLOAD <= bytes_sent(host) < 1.25 * PAYLOAD
