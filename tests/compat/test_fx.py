"""`torch.fx`, beside PyTorch's."""

import copy
import math
import operator
import pickle
import types

import pytest
import torch
from twins import as_in_torch

import refflow
from refflow.compat.supplied import fx, jit

OURS = types.SimpleNamespace(**{path.split(".")[-1]: x for path, x in fx.names().items()})


def fx_of(f):
    return torch.fx if f is torch else OURS


def model(f):
    class Model(f.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = f.nn.Sequential(f.nn.Flatten(), f.nn.ReLU())
            self.scale = f.nn.Parameter(f.full((4,), 3.0))
            self.register_buffer("shift", f.ones(4))

        def forward(self, x, offset=1):
            batch, _, _ = x.shape
            y = self.body(x) * (2 * self.scale) + self.shift
            y = f.cat([y, y[:, :1] - offset], 1) / math.sqrt(y.size(1))
            return {"y": y.view(batch, -1)}

    return Model()


def images(f):
    return f.arange(-3.0, 5).view(2, 2, 2)


@as_in_torch
def test_a_traced_module_shares_its_parameters_and_takes_other_sizes(f):
    traced = fx_of(f).symbolic_trace(original := model(f))
    results = [traced(images(f))["y"], traced(images(f)[:1], offset=5)["y"]]
    results[0].sum().backward()
    calls = [(x.name, x.op) for x in traced.graph.nodes if x.op != "get_attr"]
    return results, original.scale.grad, sorted(traced.state_dict()), calls


@as_in_torch
def test_an_edited_graph_runs_and_is_copied(f):
    traced = fx_of(f).symbolic_trace(model(f))
    (product, *_) = traced.graph.find_nodes(op="call_function", target=operator.mul)
    with traced.graph.inserting_after(product):
        product.replace_all_uses_with(traced.graph.call_function(operator.neg, product.args[1:]))
    assert traced.graph.eliminate_dead_code() and product not in traced.graph.nodes
    traced.recompile()
    return [each(images(f)) for each in (traced, copy.deepcopy(traced))]


def test_a_long_graph_is_pickled():
    def count(x):
        for _ in range(2000):
            x = x + 1
        return x

    assert pickle.loads(pickle.dumps(OURS.symbolic_trace(count)))(5) == 2005


def test_control_flow_on_a_proxy_raises_and_leaves_nothing_patched():
    before = dict(vars(refflow.nn.Module)), math.sqrt
    with pytest.raises(OURS.TraceError, match="control flow"):
        OURS.symbolic_trace(lambda x: x if x.sum() > 0 else -x)
    assert (dict(vars(refflow.nn.Module)), math.sqrt) == before and not OURS.is_fx_tracing()


def test_a_scripted_module_shares_its_parameters_and_cannot_be_saved():
    scripted = jit.script(layer := refflow.nn.Linear(1, 1))
    assert isinstance(scripted, jit.ScriptModule) and not isinstance(layer, jit.ScriptModule)
    assert scripted.weight is layer.weight and scripted(refflow.zeros(1)) == layer.bias
    with pytest.raises(NotImplementedError, match="TorchScript's file format"):
        scripted.save("layer.pt")
