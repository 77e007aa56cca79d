"""The kernels that hold tiles in registers must keep them there."""

import re

import pytest
from cuda_backend.spills import ptxas_log

from refflow._cuda.kernels.nn import attention
from refflow._cuda.kernels.templates import contraction

HOT = {
    "float32 128x128": contraction.source("float32", (128, 128)),
    "bfloat16 128x128": contraction.source("bfloat16", (128, 128)),
    "float16 128x64": contraction.source("float16", (128, 64)),
    "float64 64x64": contraction.source("float64", (64, 64)),
    "direct": contraction.source("float32", None),
    "attention": attention.source(attention.FORWARD, "float16", 64),
    "attention gradients": attention.source(attention.OF_KEYS, "float32", 128),
}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", HOT)
def test_nothing_spills_or_lies_on_the_stack(name, architecture):
    log = ptxas_log(HOT[name].text, architecture)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
