"""NumPy as a target."""

from refflow.oracle.targets.adapter import Adapter, Convention
from refflow.oracle.targets.numpy_like import FULL_NUMPY, shared_conventions
from refflow.oracle.targets.spelling import alike

adapter = Adapter(
    imports="import numpy as np",
    module="np",
    tensor="{array}",
    numpy="{x}",
    permute="np.transpose({x}, {dims})",
    expand="np.broadcast_to({x}, {shape})",
    conj="np.conj({x})",
    ops={**FULL_NUMPY, **alike("self key value", "Tensor.__setitem__")},
    refusals=["not supported for the input types", "is unsupported in linalg"],
    conventions=[
        Convention("An integer remainder by 0 is 0", "remainder", "missing error", "integer zeros"),
        Convention("Integers have no negative powers", "pow", "unexpected error", dtype="int*"),
        Convention("The angle of -0.0 is that of arctan2", "angle", "wrong value", "NaN*"),
        Convention("The sign of NaN is NaN", "sign sgn", "wrong value", "NaN*"),
        *shared_conventions("NumPy"),
    ],
)
