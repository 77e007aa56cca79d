"""Starting jobs, and how they end when a rank fails."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from distributed.ranks import LAUNCH

MPIEXEC = Path(sys.executable).with_name("mpiexec")
STARTERS = {"launch": [*LAUNCH, "-n", "2"], "mpiexec": [MPIEXEC, "-n", "2", sys.executable]}
thorough = pytest.mark.thorough

# Each rank leaves a file that is named for its process, and lists the memory that it shares.
PRELUDE = """
import os, signal, sys, time
from datetime import timedelta
from pathlib import Path
import refflow
from refflow import distributed as dist
rank, note = int(os.environ.get("RANK", 0)), Path(sys.argv[0]).with_name(f"{os.getpid()}.pid")
note.touch()
def join(*args, **options):
    dist.init_process_group("nccl", *args, **options)
    lines = Path("/proc/self/maps").read_text().splitlines()
    note.write_text(" ".join(x[x.find("/dev/shm"):].split()[0] for x in lines if "/dev/shm" in x))
    dist.barrier()
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""
SUM = """
dist.all_reduce(x := refflow.tensor(dist.get_rank() + 1))
say(dist.get_rank(), "of", dist.get_world_size(), "has", x.item())
"""
SUMMED = ["0 of 2 has 3", "1 of 2 has 3"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def start(tmp_path):
    """Starts a script. Afterwards, no rank and none of their shared memory may be left."""

    def started(command, *parts, arguments=(), **variables):
        script = tmp_path / "script.py"
        if not script.exists():
            script.write_text(PRELUDE + "\n".join(map(textwrap.dedent, parts)))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        inherited["REFFLOW_DISTRIBUTED_TIMEOUT"] = "180"  # a job that hangs must not stall the rest
        return subprocess.Popen([*command, script, *arguments], env=inherited | variables, **pipes)

    yield started
    for note in tmp_path.glob("*.pid"):
        while is_running(note.stem):  # it has closed its output, and so is on its way out
            time.sleep(0.01)
        assert not any(map(os.path.exists, note.read_text().split()))


def lines_of(*processes):
    outputs = [each.communicate() for each in processes]
    assert not any(each.returncode for each in processes), "".join(map("".join, outputs))
    return sorted(line for output, _ in outputs for line in output.splitlines())


def errors_of(process):
    errors = "".join(process.communicate())
    assert process.returncode, errors
    return errors


@pytest.mark.parametrize("starter", STARTERS)
def test_ranks_get_their_variables_arguments_and_share_of_the_cores(start, starter):
    script = """
    join()
    variables = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
    say(*variables, refflow.get_num_threads(), *sys.argv[1:])
    dist.destroy_process_group()
    """
    cores = len(os.sched_getaffinity(0))
    found = [line.split() for line in lines_of(start(STARTERS[starter], script, arguments=["-n"]))]
    assert [words[:3] + words[4:] for words in found] == [[r, r, "2", "-n"] for r in "01"]
    assert sum(int(words[3]) for words in found) in (max(cores, 2), max(cores // 2 * 2, 2))


def test_no_rank_and_no_launcher_has_a_network_socket(start):
    script = """
    join()
    tables = [Path("/proc/net", kind) for kind in ("tcp", "tcp6", "udp", "udp6")]
    rows = [row for each in tables if each.exists() for row in each.read_text().splitlines()[1:]]
    folders = [Path(f"/proc/{pid}/fd") for pid in (os.getpid(), os.getppid())]
    held = {os.readlink(each) for folder in folders for each in folder.iterdir() if each.exists()}
    say(held & {f"socket:[{row.split()[9]}]" for row in rows})
    """
    assert lines_of(start(STARTERS["launch"], script)) == ["set()"] * 2


@pytest.mark.parametrize("starter", ["launch", pytest.param("mpiexec", marks=thorough)])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('the cause')", "[rank 1] KeyError: 'the cause'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
        pytest.param("sys.exit(0)", "rank 1 has ended without making this call", marks=thorough),
    ],
)
def test_a_rank_that_fails_ends_the_job(start, starter, fault, message):
    assert message in errors_of(start(STARTERS[starter], "join()", f"if rank: {fault}", SUM))


@pytest.mark.parametrize(
    ("starter", "waiting"),
    [
        ("launch", "dist.all_reduce(refflow.ones(1))"),
        ("mpiexec", "dist.all_reduce(refflow.ones(1))"),
        pytest.param("launch", "dist.recv(refflow.ones(1))", marks=thorough),
    ],
)
def test_a_rank_that_exits_without_finalising_is_noticed(start, starter, waiting):
    process = start(STARTERS[starter], "join()", "if rank: os._exit(0)", waiting)
    assert "rank 1 has exited without finalising" in errors_of(process)


@thorough
def test_a_rank_that_nobody_waits_for_may_exit_without_finalising(start):
    script = "join(); os._exit(0) if rank else time.sleep(1.5); say('saved')"
    assert lines_of(start(STARTERS["launch"], script)) == ["saved"]


@thorough
def test_the_status_is_that_of_the_rank_that_failed(start):
    process = start(STARTERS["launch"], "join()", "sys.exit(7) if rank else time.sleep(1e6)")
    assert "rank 1 exited with status 7" in errors_of(process) and process.returncode == 7


@thorough
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("sys.exit(0) if rank else join()", "rank 1 ended without joining"),
        (
            "join(); time.sleep(1e6) if rank else dist.barrier(timeout=timedelta(seconds=0.2))",
            "barrier(): timed out after 0.2 s, waiting for the ranks [1]",
        ),
        (
            "join(); (dist.send if rank else dist.recv)(refflow.ones(3 - rank), 1 - rank)",
            "rank 1 sends 2 elements of float32 to rank 0, which expects 3 elements of float32",
        ),
    ],
)
def test_a_rank_that_does_not_come_or_agree_ends_the_job(start, script, message):
    assert message in errors_of(start(STARTERS["launch"], script))


def test_a_rank_that_never_arrives_ends_the_job_at_the_timeout(start):
    script = "time.sleep(1e6) if rank else join(timeout=timedelta(seconds=0.2))"
    assert "did not join within 0.2 s" in errors_of(start(STARTERS["launch"], script))


@thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_the_launcher(start, number):
    process = start(STARTERS["launch"], "join(); say('ready'); time.sleep(1e6)")
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    process.send_signal(number)
    errors_of(process)


def test_world_size_without_a_launcher_is_no_world_of_one(start):
    process = start([sys.executable], "join()", RANK="0", WORLD_SIZE="2", MASTER_PORT="")
    assert "refflow launch -n 2" in errors_of(process)


@thorough
def test_processes_that_were_started_by_hand_meet_by_a_file_name(start, tmp_path):
    script = f"join('file://{tmp_path}/meeting', rank=rank, world_size=2)"
    assert lines_of(*[start([sys.executable], script, SUM, RANK=r) for r in "01"]) == SUMMED


@thorough
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_child_processes_meet_by_a_port_that_is_only_a_name(start, method):
    script = f"""
    def main(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(os.getppid()))
        join(rank=rank, world_size=2)
        exec({SUM!r})
        time.sleep(0.5 * rank)  # the other's orderly end must not end this one
    if __name__ == "__main__":
        refflow.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})
    """
    assert lines_of(start([sys.executable], script)) == SUMMED


@thorough
def test_a_process_alone_is_a_world_of_one(start):
    assert lines_of(start([sys.executable], "join()", SUM)) == ["0 of 1 has 1"]


@thorough
def test_loader_workers_fork_beside_collectives(start):
    script = """
    join()
    for batch in refflow.utils.data.DataLoader(range(4), 2, num_workers=1):
        dist.all_reduce(batch)
    say(batch.tolist())
    """
    assert lines_of(start(STARTERS["launch"], script)) == ["[4, 6]"] * 2


TWO_HOSTS = """
set -e
ip link set lo up
unshare --net --uts sh -c 'hostname second; touch "$0/ready"; exec sleep infinity' "$FOLDER" &
second=$!
trap 'kill $second' EXIT
until [ -e "$FOLDER/ready" ]; do sleep 0.01; done
ip link add wire type veth peer name wire netns $second
up='ip address add $0/24 dev wire; ip link set wire up; ip link set lo up'
sh -c "$up" 10.9.0.1
nsenter --target $second --net sh -c "$up" 10.9.0.2
# Each end takes up to a second to notice the other, and until then MPI sees no address.
settle='until ip link show wire | grep -q "state UP"; do sleep 0.01; done'
sh -c "$settle"
nsenter --target $second --net sh -c "$settle"
printf '#!/bin/sh\\nshift\\nexec nsenter --target %s --net --uts sh -c "$*"\\n' $second \\
    > "$FOLDER/rsh"
chmod +x "$FOLDER/rsh"
"$MPIEXEC" -launcher rsh -launcher-exec "$FOLDER/rsh" -iface wire -hosts 10.9.0.1,10.9.0.2 -n 2 "$@"
"""


def test_two_hosts_in_network_namespaces_train_together(start, tmp_path):
    """The namespaces are joined to each other alone, and end with the test."""
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-c"]
    probe = [*isolated, "ip link add wire type veth && command -v nsenter"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs unshare, nsenter and ip, and the right to make network namespaces")
    script = """
    import socket
    join()
    rank = dist.get_rank()
    model = refflow.nn.parallel.DistributedDataParallel(refflow.nn.Linear(1 << 18, 1, bias=False))
    model(refflow.full([1 << 18], 2.0 * rank)).backward()
    wire = next(x for x in Path("/proc/net/dev").read_text().splitlines() if "wire" in x)
    has_carried_it = int(wire.split()[1]) >= 4 << 18
    mean = model.module.weight.grad.unique().tolist()
    say(rank, os.environ["LOCAL_RANK"], socket.gethostname() == "second", mean, has_carried_it)
    """
    command = [*isolated, TWO_HOSTS, "sh", sys.executable]
    # Left to itself, MPI finds that the two share their memory after all.
    by_wire = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
    process = start(command, script, FOLDER=str(tmp_path), MPIEXEC=str(MPIEXEC), **by_wire)
    assert lines_of(process) == ["0 0 False [1.0] True", "1 0 True [1.0] True"]
