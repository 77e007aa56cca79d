"""Counts what full-size steps ask of a GPU, beside the same counts for PyTorch. It needs no GPU.

    tests/with-standin-gpu python benchmarks/gpu_traffic.py

No kernel runs, so these are counts and not times: `traffic/counts.py` has the rules. The stand-in
driver takes the size of an H100, and NVIDIA's libraries are taken to accept every call that they
are offered. Exit status 1: an eager step or the allocator missed its target.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from racing.protocol import FRAMEWORK_VARIABLE
from traffic.counts import Counts

NAMES = ("resnet50", "gpt2", "llama", "llama_decode", "vit", "unet")
DTYPES, MODES, ORDERS = ("float32", "bfloat16"), ("eager", "compiled"), ("random", "growing")
MOST_BYTES = {"eager": 1.1, "compiled": 0.6}  # As a share of PyTorch's eager step.
MOST_RESERVED = 1.3
SETTINGS = {
    "STANDIN_IDLE": "1",
    "STANDIN_MULTIPROCESSORS": "132",
    "STANDIN_MEMORY_BYTES": str(80 << 30),
    "REFFLOW_CUDA_NO_CACHING": "0",
    "REFFLOW_PURE_PYTHON": "1",  # Compiled methods could not be replaced with ones that count.
}
COLUMNS = (
    *("Step", "Launches", "GB", "Of PyTorch's", "Of its ops'", "GB in products"),
    *("TFLOP on tensor cores", "Off them", "Peak GB", "Reserved", "Waits"),
)


def work(options: argparse.Namespace) -> dict[tuple[str, ...], Counts]:
    """Counts one framework's steps, in a process of its own."""
    steps = [(a, b) for a in NAMES for b in DTYPES if re.search(options.only, f"{a} {b}")]
    if os.environ[FRAMEWORK_VARIABLE] == "torch":
        from traffic import of_torch

        return {step: of_torch.count(*step) for step in steps}
    import refflow

    if not refflow.cuda.is_available() or "Stand-in" not in refflow.cuda.get_device_name():
        sys.exit("gpu_traffic: run this under tests/with-standin-gpu")
    from traffic import of_refflow

    of_refflow.install(uses_libraries=not options.own_kernels)
    found: dict[tuple[str, ...], Counts] = {
        (*step, mode): of_refflow.count(*step, is_compiled=mode == "compiled")
        for step in steps
        for mode in options.modes
    }
    for order in ORDERS if re.search(options.only, "lengths") else ():
        found[(order,)] = of_refflow.under_changing_lengths(order)
    return found


def counted_by(framework: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path, environment = Path(folder, "counts"), SETTINGS | {FRAMEWORK_VARIABLE: framework}
        command = [sys.executable, *sys.argv, "--worker", str(path)]
        if subprocess.run(command, env=os.environ | environment).returncode:
            sys.exit(2)
        return pickle.loads(path.read_bytes())


def row(title: str, own: Counts, peer: Counts) -> str:
    nbytes = own.nbytes.total()
    cells = [title, f"{own.launches.total():,}", f"{nbytes / 1e9:.1f}"]
    cells += [f"{nbytes / peer.nbytes.total():.2f}", f"{nbytes / peer.op_bytes:.2f}"]
    cells += [f"{own.product_bytes / 1e9:.1f}" if own is not peer else ""]
    cells += [f"{each / 1e12:.2f}" for each in (own.flops_on_tensor_cores, own.other_flops)]
    cells += [f"{own.peak / 1e9:.1f}", f"{own.reserved / 1e9:.1f}" if own is not peer else ""]
    return f"| {' | '.join(cells)} | {own.waits} |"


def misses(title: str, own: Counts, peer: Counts, mode: str) -> list[str]:
    share = own.nbytes.total() / peer.nbytes.total()
    checks = {
        f"moves {share:.2f} times PyTorch's bytes, not {MOST_BYTES[mode]}": share
        > MOST_BYTES[mode],
        "has more launches than PyTorch": own.launches.total() > peer.launches.total(),
        "waits for the GPU": own.waits > 0,
    }
    return [f"{title} {what}" for what, is_missed in checks.items() if is_missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern, as in 'gpt2 bf' or 'lengths'")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--own-kernels", action="store_true", help="do without NVIDIA's libraries")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="list N kernels of each")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        options.worker.write_bytes(pickle.dumps(work(options)))
        return 0

    ours, theirs = counted_by("refflow"), counted_by("torch")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed: dict[str, list[str]] = {mode: [] for mode in MODES}
    details = []
    for step, peer in theirs.items():
        sides = {"PyTorch": peer} | {mode: ours[*step, mode] for mode in options.modes}
        for side, own in sides.items():
            print(row(title := " ".join([*step, side]), own, peer))
            if own is not peer:
                missed[side] += misses(title, own, peer, side)
            worst = own.nbytes.most_common(options.worst)
            kernels = [f"{name} {n / 1e9:.2f} GB in {own.launches[name]}" for name, n in worst]
            details += [f"{title}: {'; '.join(kernels)}"] if kernels else []
    for order in ORDERS:
        if own := ours.get((order,)):
            line = (
                f"Under {order} lengths, {own.reserved / own.peak:.2f} times the peak is reserved"
            )
            details.append(f"{line} ({own.reserved / 1e9:.1f} GB for {own.peak / 1e9:.1f})")
            missed["eager"] += [line] * (own.reserved > MOST_RESERVED * own.peak)
    print("", *details, *(f"Missed: {x}" for each in missed.values() for x in each), sep="\n")
    return int(bool(missed["eager"]))


if __name__ == "__main__":
    sys.exit(main())
