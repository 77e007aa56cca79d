"""The kernels that training spends its time in keep all that they need in registers."""

import itertools
import re

from cuda_backend.spills import ptxas_log

import refflow
from refflow._cuda.runtime.source import Source
from refflow.nn import functional as F


def hot_ops():
    """In shapes that no other test has, so that each kernel is looked up anew."""
    x = refflow.ones(2, 3, 11, 13, device="cuda", requires_grad=True)
    scale = refflow.ones(3, device="cuda", requires_grad=True)
    y = F.max_pool2d(F.batch_norm(x, None, None, scale, scale, training=True), 2)
    y = F.dropout(F.layer_norm(y.movedim(1, -1), [3], scale, scale))
    y.log_softmax(-1).backward(y.detach())
    refflow.optim.Adam([scale]).step()


HOT = [
    *("batch_statistics", "batch_norm", "batch_norm_backward", "parameter_gradients"),
    *("layer_norm_backward", "log_softmax", "MaxPool", "Kept", "adam_step"),
]


def test_hot_kernels_spill_no_registers(gpu, monkeypatch):
    sources, load = {}, Source.load
    monkeypatch.setattr(Source, "load", lambda self: sources.update([self]) or load(self))
    with refflow.set_backend("cuda", exact_rng=False):
        hot_ops()
    for name, architecture in itertools.product(HOT, ["sm_80", "sm_90", "sm_100"]):
        log = ptxas_log(sources[f"{name}_kernel"], architecture)
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
