"""The two candidate transports between hosts, on two ranks over TCP. Open MPI and mpi4py are not dependencies.

torchrun --standalone --nproc-per-node 2 -m benchmarks.transports gloo
mpirun -n 2 --mca pml ob1 --mca btl tcp,self --mca osc pt2pt python -m benchmarks.transports mpi
"""

import statistics
import sys
import threading
import time

import torch
import torch.distributed as dist

from benchmarks.tables import table

SIZES = {"4 bytes": 4, "80 KiB": 8 * 5120 * 2, "4 MiB": 4 << 20}
PUTS, BUSY_SECONDS = 300, 0.2


def gloo():
    """A put is a message that a thread of the target receives and acknowledges."""
    dist.init_process_group("gloo")
    receipt = torch.zeros(1)

    def put(data):
        dist.send(data, 1)
        dist.recv(receipt, 1)

    def serve(data, count):
        for _ in range(count):
            dist.recv(data, 0)
            dist.send(receipt, 0)

    def expect(data, count):
        thread = threading.Thread(target=serve, args=(data, count))
        thread.start()
        return thread.join

    return dist.get_rank(), put, expect, dist.barrier


def mpi():
    import mpi4py

    mpi4py.rc.thread_level = "funneled"  # Open MPI's windows over TCP refuse full threading
    from mpi4py import MPI

    window = MPI.Win.Allocate(max(SIZES.values()), comm=MPI.COMM_WORLD)
    window.Lock_all()

    def put(data):
        window.Put(data.numpy(), 1)
        window.Flush(1)

    return MPI.COMM_WORLD.rank, put, lambda data, count: lambda: None, MPI.COMM_WORLD.Barrier


def main():
    rank, put, expect, barrier = {"gloo": gloo, "mpi": mpi}[sys.argv[1]]()

    def microseconds(size, count, busy=0.0):
        """Until a put is known to have landed. For `busy` seconds the target makes no call, as when it computes."""
        data, times = torch.zeros(size, dtype=torch.uint8), []
        barrier()
        if rank == 1:
            finish = expect(data, count)
            time.sleep(busy)
            finish()
        time.sleep(busy / 10)
        for _ in range(count if rank == 0 else 0):
            began = time.perf_counter()
            put(data)
            times.append(time.perf_counter() - began)
        barrier()
        return f"{statistics.median(times or [0]) * 1e6:,.0f}"

    rows = [(name, microseconds(size, PUTS)) for name, size in SIZES.items()]
    rows.append((f"4 bytes, to a rank that is busy for {BUSY_SECONDS} s", microseconds(4, 1, BUSY_SECONDS)))
    if rank == 0:
        table(sys.argv[1], ["Put", "Microseconds"], rows)


if __name__ == "__main__":
    main()
