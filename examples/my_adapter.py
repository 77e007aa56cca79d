"""An adapter, here for NumPy's masked arrays. Run `refflow check examples/my_adapter.py`."""

from refflow.oracle import Adapter, Convention, alike, formula, function

adapter = Adapter(
    imports="import numpy.ma as ma",
    module="ma",
    tensor="ma.array({array})",
    numpy="ma.filled({x})",
    dtype="np.dtype('{name}')",
    permute="{x}.transpose({dims})",
    ops={
        **alike("input", "abs exp log tanh neg:negative"),
        **alike("input", "sum mean", dim="axis", keepdim="keepdims"),
        "var": function("var", "input", dim="axis", correction="ddof").passing(ddof=1),
        "matmul": formula("{input} @ {other}"),
    },
    conventions=[Convention("Values outside a function's domain are masked", "log", "wrong value")],
)
