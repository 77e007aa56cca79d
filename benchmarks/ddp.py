"""Races ResNet-50 training under DistributedDataParallel on two ranks: refflow, and PyTorch's gloo.

Both sides run this file as their ranks, with the same weights, batches and share of the cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from racing.protocol import FRAMEWORK_VARIABLE

RANKS = 2
WARM_UP = 2  # steps. The loss after the first shows whether the gradients were averaged
TOLERANCE = 1e-3  # of those losses, as in the race on one process


def as_rank(meeting: str, batch: int, steps: int, size: int) -> None:
    """Rank 0 prints the first losses, and the median time of a step."""
    from types import SimpleNamespace

    import numpy as np
    from racing.framework import torch
    from racing.kit import Kit
    from racing.nets.vision import resnet50

    rank, dist = int(os.environ["RANK"]), torch.distributed
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    kit = Kit(SimpleNamespace(device="cpu"))
    kit.rng = np.random.default_rng(rank)
    model = torch.nn.parallel.DistributedDataParallel(kit.load(resnet50()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images, labels = kit.normal(batch, 3, size, size), kit.integers(1000, batch)
    losses, times = [], []
    for _ in range(WARM_UP + steps):
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        dist.barrier()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    if rank == 0:
        print(json.dumps([losses[:WARM_UP], statistics.median(times[WARM_UP:])]))
    dist.destroy_process_group()


def run(framework: str, *settings: int) -> tuple[list[float], float]:
    cores = sorted(os.sched_getaffinity(0))
    each = max(len(cores) // RANKS, 1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = json.dumps([str(Path(folder, "meeting")), *settings])
        variables = os.environ | {FRAMEWORK_VARIABLE: framework, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, "--as-rank", arguments],
                env=variables | {"RANK": str(rank), "OMP_NUM_THREADS": str(each)},
                stdout=subprocess.PIPE,
                preexec_fn=lambda rank=rank: os.sched_setaffinity(
                    0, cores[rank * each :][:each] or cores
                ),
            )
            for rank in range(RANKS)
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit(f"a rank of {framework} failed")
    return json.loads(outputs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="per rank")
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=2, help="the sides take turns")
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return as_rank(*json.loads(options.as_rank))
    print("| Batch per rank | PyTorch, ms | refflow, ms | Ratio |\n|---|---|---|---|")
    for batch in options.batches:
        best = {"torch": float("inf"), "refflow": float("inf")}
        for _ in range(options.rounds):
            losses = {}
            for side in best:
                losses[side], seconds = run(side, batch, options.steps, options.size)
                best[side] = min(best[side], seconds)
            allowed = TOLERANCE * abs(losses["torch"][0])
            if not all(abs(a - b) <= allowed for a, b in zip(*losses.values(), strict=True)):
                sys.exit(f"the losses differ at batch {batch}: {losses}")
        theirs, ours = (1e3 * seconds for seconds in best.values())
        print(f"| {batch} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} |", flush=True)
    return None


if __name__ == "__main__":
    main()
