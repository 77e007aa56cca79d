import pytest

TOY = """
import numpy as np

__version__ = "0.7"
float32, float64, int64 = np.float32, np.float64, np.int64

def tanh(x, name=None): return np.tanh(x)
def cos(x, name=None): return np.cos(x) * x.dtype.type(1.001)
def log(input, out=None): return np.log(input)
def subtract(x, y): return x - y
def sum(x, axis=None, dtype=None, keepdim=False): return x.sum(axis, dtype, keepdims=keepdim)
def var(x, axis=None, ddof=0): return x.var(axis, ddof=ddof)
def pick(x, index, axis=0, mode="raise"): return x.take(index, axis, mode=mode)
def cholesky(x): return np.linalg.cholesky(x)
def ones(shape, dtype="float32"): return np.ones(shape, dtype)
def argsort(x, axis=-1, unstable=True): return x.argsort(axis, stable=not unstable)
def scale(x, scale=1.0, bias=0.0, after=True, act=None, name=None): return (x + bias) * scale
def gather(x, index, name=None): return x[index[:, 0]]
def stanh(x, scale_a=0.67, scale_b=1.7159): return np.tanh(x * scale_b) * scale_a

class Beta:
    def __init__(self, alpha, beta): ...
"""

ADAPTER = """
import operator
from refflow.oracle.targets.adapter import Adapter
from refflow.oracle.targets.spelling import alike, formula, function, tensors

adapter = Adapter(
    imports="import toy",
    module="toy",
    tensor="{array}",
    ops={
        **alike("input", "tanh cos log linalg.cholesky:cholesky erf"),
        "sub": [
            function("subtract", "input other").when(tensors("input", "other")),
            formula("{input} - {other}"),
        ],
        "rsqrt": formula("np.reciprocal(np.sqrt({input}))"),
        "sum": function("sum", dim="axis", keepdim="keepdim", dtype="dtype"),
        "var": function("var", dim="axis", correction="ddof").passing(ddof=1),
        "index_select": function("pick", "input index", dim="axis"),
        "ones": function("ones", "size", dtype="dtype"),
        "argsort": function("argsort", dim="axis", stable="unstable").converting(
            stable=operator.not_
        ),
    },
    others={
        "__version__": function("__version__", ""),
        "distributions.Beta": function("Beta", "concentration1 concentration0"),
    },
    notes={"cos": "It is a little off."},
    inert=["name"],
)
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The adapter file of a framework that is spelt much as Paddle is, and whose `cos` is wrong."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toy.py").write_text(TOY)
    (tmp_path / "toy_adapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(tmp_path)
    return "toy_adapter.py"
