"""Process groups, including the default group."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

from refflow.distributed import job as jobs
from refflow.distributed.work import Message, MismatchError, QueuePosition, Steps, Work


class Backend(str):
    """The name of a backend. Every name selects MPI, with NCCL for CUDA tensors if installed."""

    GLOO, NCCL, MPI, UNDEFINED = "gloo", "nccl", "mpi", "undefined"

    def __new__(cls, name: str) -> Backend:
        if not isinstance(name, str):
            raise ValueError(f"backend must be a string, not {name!r}")
        if not all(is_known_backend(each.rpartition(":")[2]) for each in name.lower().split(",")):
            raise ValueError(f"backend must be 'gloo', 'nccl' or 'mpi', not {name!r}")
        return super().__new__(cls, name.lower())


def is_known_backend(backend: str) -> bool:
    return backend.strip() in (Backend.GLOO, Backend.NCCL, Backend.MPI)


class ProcessGroup:
    """A set of ranks with its own communicator. All members must create it at the same point."""

    _counts: ClassVar[Counter[tuple[int, ...]]] = Counter()

    def __init__(self, ranks: Sequence[int], backend: str = "mpi", timeout: float = 0) -> None:
        job = self.job = jobs.join()
        self.ranks, self.backend, self.timeout = tuple(ranks), backend, timeout
        self.others = [rank for rank in self.ranks if rank != job.rank]
        self._counts[self.ranks] += 1
        self.key = self.ranks, self._counts[self.ranks]  # It is equal on every member.
        self.nccl: dict[Any, Any] = {}  # For each device, its NCCL communicator or None.
        self.is_destroyed = False
        self._sequence_numbers = itertools.count(1)
        self._unreported: deque[Work] = deque()  # Collectives started with `async_op`.
        self.start_work("new_group", self._handshake()).wait()
        self.comm = job.control.Create_group(job.control.group.Incl(self.ranks))

    def rank(self) -> int:
        return self.ranks.index(self.job.rank)

    def size(self) -> int:
        return len(self.ranks)

    @cached_property
    def secondary(self) -> ProcessGroup:
        """A second group of the same ranks.

        It is for transfers that each rank may order differently relative to this group's
        collectives.
        """
        return ProcessGroup(self.ranks, self.backend, self.timeout)

    def _handshake(self) -> Steps:
        """Waits for all members, because creating a communicator busy-waits and cannot time out."""
        control, own = self.job.control, hashlib.sha256(repr(self.ranks).encode()).digest()
        received = {rank: bytearray(len(own)) for rank in self.others}
        yield [
            Message(call(digest, rank, jobs.HANDSHAKE_TAG), [rank])
            for rank in self.others
            for call, digest in ((control.Irecv, received[rank]), (control.Isend, own))
        ]
        for rank, theirs in received.items():
            if theirs != own:
                raise MismatchError(f"rank {rank} asks for a group other than {list(self.ranks)}")
        return None

    def start_work(self, name: str, steps: Steps | None, is_collective: bool = False) -> Work:
        """Starts a transfer. A collective waits until the group's earlier ones have finished."""
        position = (
            QueuePosition(self.key, next(self._sequence_numbers), self.others)
            if is_collective
            else None
        )
        return Work(self.job, name, steps, self.timeout or self.job.timeout, position)

    def track_async_work(self, work: Work) -> None:
        """Keeps a collective for `complete_async_work`, in case the program never waits for it."""
        while self._unreported and self._unreported[0].is_reported:
            self._unreported.popleft()
        self._unreported.append(work)

    def complete_async_work(self, waits: bool = False) -> None:
        """Delivers the results or errors of finished collectives that nobody has waited for.

        With `waits`, it also waits for those that are still running.
        """
        while self._unreported and (waits or not self._unreported[0].is_running):
            if not (work := self._unreported.popleft()).is_reported:
                work.wait()

    def __repr__(self) -> str:
        return f"<ProcessGroup of the ranks {list(self.ranks)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessGroup:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a process group cannot be pickled, because it exists only in its job")


class GroupMember:
    WORLD: ClassVar[ProcessGroup | None] = None
    NON_GROUP_MEMBER = -100  # `new_group` returns this to a rank outside the group.


Group = ProcessGroup | int | None

_groups: list[ProcessGroup] = []
_internal: dict[tuple[int, ...], ProcessGroup] = {}


def internal_group(ranks: Iterable[int]) -> ProcessGroup:
    """Returns a cached group that needs no `init_process_group`. Only its members may call this."""
    key = tuple(sorted(set(ranks)))
    if key not in _internal:
        _internal[key] = ProcessGroup(key)
    return _internal[key]


def is_initialized() -> bool:
    return GroupMember.WORLD is not None


def seconds(timeout: timedelta | None) -> float:
    """Checks a timeout and converts it to seconds. None becomes 0."""
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout}")
    return timeout.total_seconds() if timeout else 0


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: None = None,
    group_name: str = "",
    pg_options: object = None,
    device_id: object = None,
) -> None:
    """Joins the job and creates the default group. `timeout` limits that and every later wait.

    Under `refflow launch` or `mpiexec`, no argument is needed. Processes that were started in
    another way find each other through `init_method`, and must be on one host.
    """
    if is_initialized():
        raise ValueError("init_process_group(): the default group exists already")
    if store is not None:
        raise NotImplementedError("init_process_group(): refflow has no stores; give init_method")
    name, limit = Backend("mpi" if backend is None else backend), seconds(timeout)
    given = [None if each == -1 else each for each in (rank, world_size)]
    job = jobs.join(init_method, given[0], given[1], limit)
    if rank not in (-1, job.rank) or world_size not in (-1, job.size):
        raise ValueError(
            f"init_process_group(): this is rank {job.rank} of {job.size}, "
            f"not rank {rank} of {world_size}"
        )
    job.timeout = limit or job.timeout
    _groups.append(ProcessGroup(range(job.size), name))
    GroupMember.WORLD = _groups[-1]


def destroy_process_group(group: Group = None) -> None:
    """Destroys a group, or by default all. The process stays in the job and may make new groups."""
    if (found := resolve_group(group)) is None:
        return
    for each in [*_groups] if found is GroupMember.WORLD else [found]:
        each.complete_async_work(waits=True)
        each.is_destroyed = True
        each.comm.Free()
        _groups.remove(each)
    if found is GroupMember.WORLD:
        GroupMember.WORLD = None


def world() -> ProcessGroup:
    if GroupMember.WORLD is None:
        raise ValueError("there is no default process group yet; call init_process_group()")
    return GroupMember.WORLD


def resolve_group(group: Group) -> ProcessGroup | None:
    """Returns the group that a `group` argument stands for, or None if this rank is not in it."""
    if group is None:
        return world()
    if isinstance(group, ProcessGroup):
        if group.is_destroyed:
            raise ValueError(f"{group} has been destroyed")
        return group
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        return None
    raise TypeError(f"group must be a process group or None, not {type(group).__name__}")


def require_group(group: Group) -> ProcessGroup:
    if (found := resolve_group(group)) is None:
        raise ValueError(f"rank {get_rank()} is not in the group")
    return found


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
) -> Any:
    """Creates a group of these ranks, by default of all. Other ranks get `NON_GROUP_MEMBER`."""
    default = world()
    members = list(default.ranks if ranks is None else ranks)
    if len(set(members)) < len(members) or not set(members) <= set(default.ranks):
        raise ValueError(
            f"new_group(): ranks must be distinct and below {default.size()}, not {members}"
        )
    name, limit = Backend(backend or default.backend), seconds(timeout)
    if default.rank() not in members:
        return GroupMember.NON_GROUP_MEMBER
    _groups.append(ProcessGroup(sorted(members) if sort_ranks else members, name, limit))
    return _groups[-1]


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]], *args: Any, **kwargs: Any
) -> tuple[ProcessGroup | None, list[Any]]:
    """Creates a group for each list of ranks. Returns this rank's group and the list of all."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if len(set(listed)) < len(listed):
        raise ValueError(f"a rank is in two of the subgroups {ranks_per_subgroup_list}")
    made = [new_group(ranks, *args, **kwargs) for ranks in ranks_per_subgroup_list]
    return next((each for each in made if isinstance(each, ProcessGroup)), None), made


def new_subgroups(
    group_size: int | None = None, group: Group = None, *args: Any, **kwargs: Any
) -> tuple[ProcessGroup | None, list[Any]]:
    """Divides a group into subgroups of `group_size` ranks, by default one for each host."""
    parent = require_group(group)
    size = parent.job.local_size if group_size is None else group_size
    if size < 1 or parent.size() % size:
        raise ValueError(f"new_subgroups(): group_size {size} does not divide {parent.size()}")
    runs = [parent.ranks[start : start + size] for start in range(0, parent.size(), size)]
    return new_subgroups_by_enumeration(runs, *args, **kwargs)


def get_rank(group: Group = None) -> int:
    """Returns this process's rank in the group, or -1 if it is not a member."""
    return found.rank() if (found := resolve_group(group)) else -1


def get_world_size(group: Group = None) -> int:
    """Returns the size of the group, or -1 if this process is not a member."""
    return found.size() if (found := resolve_group(group)) else -1


def get_backend(group: Group = None) -> str:
    return require_group(group).backend


def get_process_group_ranks(group: Group = None) -> list[int]:
    return list(require_group(group).ranks)


def get_group_rank(group: Group, global_rank: int) -> int:
    ranks = require_group(group).ranks
    if global_rank not in ranks:
        raise ValueError(f"rank {global_rank!r} is not in the group of the ranks {list(ranks)}")
    return ranks.index(global_rank)


def get_global_rank(group: Group, group_rank: int) -> int:
    ranks = require_group(group).ranks
    if group_rank not in range(len(ranks)):
        raise ValueError(f"a group of {len(ranks)} ranks has no rank {group_rank!r}")
    return ranks[group_rank]


def resolve_peer(group: ProcessGroup, name: str, in_world: int | None, in_group: int | None) -> int:
    """Returns the group rank named by one of a pair of arguments, such as `src` and `group_src`."""
    if in_world is not None and in_group is None:
        return get_group_rank(group, in_world)
    if in_world is None and in_group is not None:
        return get_group_rank(group, get_global_rank(group, in_group))
    raise ValueError(f"give exactly one of {name} and group_{name}")
