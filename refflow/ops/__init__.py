"""The semantics: every op, with its checks, its mathematics and its gradient. One family a file.

Importing a family registers its ops, and `refflow`'s namespaces are filled from that register.
"""

from refflow.ops import (
    arithmetic,
    comparison,
    complex_parts,
    conversion,
    creation,
    elementary,
    extrema,
    from_data,
    gathering,
    indexing,
    joining,
    logic,
    matmul,
    queries,
    random,
    reductions,
    rounding,
    scans,
    selection,
    slicing,
    sorting,
    special,
    views,
)
from refflow.ops.linalg import inverse
from refflow.ops.nn import activations, convolution, linear, losses, normalization, pooling
