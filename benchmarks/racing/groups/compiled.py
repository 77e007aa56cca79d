"""The whole programs of `racing/programs/`, with each step under `compile`."""

from racing.groups.programs import all_programs
from racing.workload import Group

group = all_programs(Group("compiled"), is_compiled=True)
