"""What ptxas makes of the kernels that training spends its time in."""

import re

import pytest
from cuda_backend.spills import ptxas_log

import refflow
from refflow._cuda import backend
from refflow._cuda.kernels.nn import attention, norm_backward
from refflow._cuda.kernels.templates import contraction
from refflow._cuda.runtime import compiler
from refflow._cuda.runtime.source import Source
from refflow.nn import functional as F

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]


def attention_pass(name, dtype, features, **options):
    tiling = attention.tilings(name, dtype, 1024, 1024, features)[0]
    return attention.source(name, dtype.name, tiling, **options)


PASSES = attention.FORWARD, attention.OF_QUERIES, attention.OF_KEYS
ON_TENSOR_CORES = {
    "pipelined": contraction.pipelined_source("bfloat16", (128, 128), (True, True), True),
    "pipelined, transposed": contraction.pipelined_source(
        "float16", (128, 64), (False, False), False
    ),
    **{f"{x} 64": attention_pass(x, refflow.bfloat16, 64, has_dropout=True) for x in PASSES},
    **{f"{x} 128": attention_pass(x, refflow.float16, 128) for x in PASSES},
    "decoding": attention_pass(attention.FORWARD, refflow.bfloat16, 128, has_parts=True),
}
WITH_TILES = ON_TENSOR_CORES | {
    "float32 128x128": contraction.source("float32", (128, 128)),
    "bfloat16 128x128": contraction.source("bfloat16", (128, 128)),
    "float64 64x64": contraction.source("float64", (64, 64)),
    "layer norm's gradients": norm_backward.source("layer_norm", ["bfloat16"] * 3, 128),
    "RMS norm's gradients": norm_backward.source("rms_norm", ["float32"] * 3, 1024),
    "direct": contraction.source("float32", None),
    **{f"{x} float32": attention_pass(x, refflow.float32, 64) for x in PASSES},
}


def assert_nothing_spills(source, architecture):
    log = ptxas_log(source.text, architecture)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log


def instructions(source):
    """A cubin with line information contains its PTX."""
    return compiler.cubin(source.text, "sm_90").decode("latin-1")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", WITH_TILES)
def test_tiles_stay_in_registers(name, architecture):
    assert_nothing_spills(WITH_TILES[name], architecture)


@pytest.mark.parametrize("name", ["pipelined", "FORWARD 64"])
def test_tensor_cores_are_fed_by_asynchronous_copies(name):
    text = instructions(ON_TENSOR_CORES[name])
    assert all(each in text for each in ("mma.sync", "ldmatrix", "cp.async"))


def test_the_oldest_gpu_can_compile_attention_without_those():
    assert b"ldmatrix" not in compiler.cubin(ON_TENSOR_CORES["FORWARD 64"].text, "sm_75")


def training_step():
    """The tensors are just large enough for packs."""
    options = {"dtype": refflow.bfloat16, "device": "cuda", "requires_grad": True}
    x, scale = refflow.ones(4, 16, 16, 16, **options), refflow.ones(16, **options)
    y = F.batch_norm(x, None, None, scale, scale, training=True)
    y = F.dropout(F.gelu(F.layer_norm(y, [16], scale, scale), approximate="tanh"))
    y = F.max_pool2d(y.log_softmax(-1), 2).view(-1, 64)
    F.cross_entropy(y, refflow.zeros(len(y), dtype=refflow.int64, device="cuda")).backward()
    refflow.nn.utils.clip_grad_norm_([x], 1)
    refflow.optim.Adam([x]).step()


IN_PACKS = [
    *("batch_statistics", "batch_norm", "batch_norm_backward", "parameter_gradients"),
    *("layer_norm", "layer_norm_backward", "log_softmax", "log_softmax_backward"),
    *("gelu_tanh", "gelu_tanh_backward", "seeded_dropout"),
    *("cross_entropy", "cross_entropy_backward", "norm_shares", "scale_all", "adam_step"),
]


def test_other_hot_kernels_load_16_bytes_at_a_time_and_spill_nothing(gpu, monkeypatch):
    sources, load = {}, Source.load
    monkeypatch.setattr(
        Source, "load", lambda self: sources.update({self.name: self}) or load(self)
    )
    backend.memo.clear()
    with refflow.set_backend("cuda", exact_rng=False):
        training_step()
    for name in (*IN_PACKS, "MaxPool"):
        assert_nothing_spills(source := sources[f"{name}_kernel"], "sm_90")
        has_packs = re.search(
            r"ld(\.global)?(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)", instructions(source)
        )
        assert has_packs or name not in IN_PACKS, name
