"""The rank of this process and the size of its job. The first query joins the job, if any."""

from __future__ import annotations

from refflow.distributed import job
from refflow.distributed.sharding.placements import placement

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]

all_device_placement = placement.all


def get_rank() -> int:
    return job.get_rank()


def get_world_size() -> int:
    return job.get_world_size()


def get_local_rank() -> int:
    """Returns the index of this rank among the ranks on its host."""
    return job.join().local_rank if get_world_size() > 1 else 0


def get_node_size() -> int:
    """Returns the number of hosts."""
    return len(set(job.join().hosts)) if get_world_size() > 1 else 1
