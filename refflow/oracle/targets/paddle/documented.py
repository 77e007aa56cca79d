"""The differences that Paddle documents, in its docstrings or in its error messages."""

from refflow.oracle.targets.adapter import Convention

_DTYPE, _LENIENT, _STRICT = "wrong dtype", "missing error", "unexpected error"

CONVENTIONS = [
    Convention("only sums of bool and int32 widen to int64", "sum", _DTYPE, dtype="*int8,int16"),
    Convention(
        "the result has the input's dtype", "prod trace copysign pow", _DTYPE, dtype="*int*,bool"
    ),
    Convention("the exponent has the input's dtype", "frexp", _DTYPE),
    Convention("integers give float64", "atan2", _DTYPE, dtype="int*"),
    Convention("the default dtype is float32, whatever the value", "full", _DTYPE),
    Convention("the result is float32", "one_hot", _DTYPE),
    Convention("the indices are int32", "*max_pool?d", _DTYPE, dtype="*float*"),
    Convention("the result is a tensor, not Python's bool", "allclose equal", _DTYPE),
    Convention("it takes integers and bools", "mean", _LENIENT, dtype="*int*,bool"),
    Convention("indices may be int32", "take one_hot", _LENIENT, dtype="int32"),
    Convention("it takes inputs with more dims", "outer trace", _LENIENT, "*shapes"),
    Convention("the inputs must have one dtype", "stack", _STRICT, "*promotion*"),
]

REFUSALS = [
    # Paddle has no kernel for a dtype, or for a pair of them.
    r"kernel .* is not registered",
    r"does not have '.*' op registered",
    r"doesn't have any grad op",
    r"Type promotion only support",
    r"\(Unimplemented\)",
    r"(data type of input|dtype)( Variable)? (must|should) be (one of|'?float32)",
    r"received values data type \w+ can not meet",
    # A layer takes only batches, and `cholesky_inverse` only one matrix.
    r"Input X is \d-D tensor",
    r"should be (a )?\d-?D (or 5-D )?[tT]ensor",
    r"should (be the format of|have) \[N, C",
    r"must be (of )?\d-dimensional",
    r"Expected 2 or more dimensions",
    # Paddle refuses a mode, or an input outside its domain.
    r"only support 4-D  or 5-D tensor",
    r"mode of grid sample function should be in",
    r"of image_resize can only be",
    r"argument [xy] must be greater than or equal to 0",
]
