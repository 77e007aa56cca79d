"""The whole programs of `racing/programs/`, as they are written."""

import importlib
import pkgutil
from functools import partial

from racing import programs
from racing.framework import torch
from racing.kit import Kit
from racing.workload import Group, Trial

for module in pkgutil.iter_modules(programs.__path__, "racing.programs."):
    importlib.import_module(module.name)


def trial(name: str, is_compiled: bool, kit: Kit) -> Trial:
    step = programs.PROGRAMS[name][0](kit)
    torch.manual_seed(0)
    return Trial(torch.compile(step) if is_compiled and kit.side.compiler else step)


def all_programs(group: Group, is_compiled: bool) -> Group:
    for name, (_, tolerance) in programs.PROGRAMS.items():
        group.add(name, tolerance=tolerance, checked_calls=3)(partial(trial, name, is_compiled))
    return group


group = all_programs(Group("programs"), is_compiled=False)
