"""Futures, pytrees and the habits of modules that libraries rely on, beside PyTorch's."""

import collections
import threading

import pytest
import torch
from twins import as_in_torch

from refflow.compat.supplied import futures, pytree

Point = collections.namedtuple("Point", "x y")


@as_in_torch
def test_futures_chain_and_collect_across_threads(f):
    api = torch.futures if f is torch else futures
    first, failing = api.Future(), api.Future()
    both = api.collect_all([first, first.then(lambda done: done.value() + 1)])
    was_done = both.done()
    threading.Thread(target=first.set_result, args=[2]).start()
    failing.set_exception(ValueError("lost"))
    with pytest.raises(ValueError, match="lost"):
        failing.wait()
    with pytest.raises(RuntimeError):
        failing.set_result(1)
    return was_done, api.wait_all(both.wait())


@as_in_torch
def test_the_paths_of_a_tree_lead_to_its_leaves(f):
    api, tree = torch.utils._pytree if f is torch else pytree, {"a": [1, Point(2, 3)], "b": (4,)}
    pairs, structure = api.tree_flatten_with_path(tree)
    paths = [(api.keystr(path), api.key_get(tree, path), leaf) for path, leaf in pairs]
    return paths, api._broadcast_to_and_flatten({"a": 7, "b": 8}, structure)


@as_in_torch
def test_an_empty_module_dict_does_not_call_update(f):
    class Metrics(f.nn.ModuleDict):
        def update(self, predictions, targets):
            raise AssertionError("this has another meaning here")

    return len(Metrics())
