"""`torchrun`, or `python -m torch.distributed.run`, for a job on one host."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

import refflow
from refflow.compat.children import environment
from refflow.distributed import launcher
from refflow.distributed.environment import cores

# The launcher connects the ranks itself, and leaves their output where it is.
_IGNORED = """
    rdzv-backend rdzv-endpoint rdzv-conf monitor-interval start-method role log-dir redirects tee
    local-addr local-ranks-filter logs-specs
"""


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchrun", description="Run a script as several ranks.")

    def option(name: str, *short: str, **settings: object) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}", *short])
        parser.add_argument(*spellings, **settings)  # type: ignore[arg-type]

    option("nproc-per-node", default="1", help="a number, cpu, gpu or auto")
    option("nnodes", default="1", choices=["1", "1:1"], help="use mpiexec for several hosts")
    option("node-rank", type=int, default=0, choices=[0])
    option("master-addr", default="127.0.0.1")
    option("master-port", type=int, default=29500)
    option("rdzv-id", default="none")
    option("max-restarts", type=int, default=0, help="how often to restart a job that failed")
    option("module", "-m", action="store_true", help="run a module")
    option("no-python", action="store_true", help="run a program that is not a Python script")
    for name in "standalone", "use-env", "run-path":
        option(name, action="store_true", help="has no effect")
    for name in _IGNORED.split():
        option(name, *{"redirects": ["-r"], "tee": ["-t"]}.get(name, []), help="has no effect")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def _count(wanted: str) -> int:
    if wanted in ("auto", "cpu", "gpu"):
        gpus = 0 if wanted == "cpu" else refflow.cuda.device_count()
        count = gpus if gpus or wanted == "gpu" else len(cores())
    else:
        count = int(wanted) if wanted.isdecimal() else 0
    if count < 1:
        raise SystemExit(f"torchrun: --nproc-per-node={wanted} gives no process to run")
    return count


def run(args: argparse.Namespace) -> None:
    """Runs the job, and exits with its status if it fails more often than `max_restarts`."""
    count = _count(str(args.nproc_per_node))
    python = [] if args.no_python else [sys.executable, *["-m"] * args.module]
    command = [*python, args.training_script, *args.training_script_args]
    if args.no_python and not shutil.which(command[0]):
        raise SystemExit(f"torchrun: there is no program {command[0]}")
    variables = {
        "GROUP_RANK": 0,
        "MASTER_ADDR": args.master_addr,
        "MASTER_PORT": args.master_port,
        "TORCHELASTIC_MAX_RESTARTS": args.max_restarts,
        "TORCHELASTIC_RUN_ID": args.rdzv_id,
    }
    os.environ.update(environment(), **{name: str(value) for name, value in variables.items()})
    for attempt in range(max(args.max_restarts, 0) + 1):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
        status = launcher.launch(command, count)
        if not status:
            return
        if status - 128 in launcher.STOP_SIGNALS:
            break
    raise SystemExit(status)


def main(args: Sequence[str] | None = None) -> None:
    run(get_args_parser().parse_args(args))


if __name__ == "__main__":
    main()
