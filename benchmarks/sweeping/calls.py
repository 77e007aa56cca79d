"""How each op is called. Most calls follow from the op's signature, and the rest are listed."""

import inspect
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from sweeping.inputs import Inputs

Recipe = Callable[[Inputs, str], tuple[Any, ...]]
"""Given the op's name, returns its positional arguments, and optionally a dict of keywords."""

RECIPES: list[tuple[list[str], Recipe]] = []


def calls(patterns: str, recipe: Recipe) -> None:
    RECIPES.append((patterns.replace("F.", "nn.functional.").split(), recipe))


def recipe_for(op: str) -> Recipe | None:
    return next((r for names, r in RECIPES if any(fnmatchcase(op, x) for x in names)), None)


def generic_arguments(signature: inspect.Signature) -> list[str] | None:
    """Names the arguments of an op that needs only tensors and a dim. Others return None."""
    names = []
    for name, parameter in signature.parameters.items():
        if name == "dim" and names:
            names.append(name)
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            if not parameter.annotation.startswith("Tensor"):
                return None
            names.append("tensor")
    return names or None


def generic(inputs: Inputs, names: list[str]) -> tuple[Any, ...]:
    keywords = {"dim": inputs.dim()} if "dim" in names else {}
    return *[inputs.x() for name in names if name == "tensor"], keywords


def rank_of(op: str) -> int:
    return next(int(letter) for letter in op if letter.isdigit())


def product(i: Inputs, *batch: int) -> tuple[Any, Any]:
    rows, inner = (max(2, min(n, 1100) // (2 if batch else 1)) for n in (i.rows, i.columns))
    return i.x(*batch, rows, inner), i.x(*batch, inner, i.pick(inner, rows))


def added(i: Inputs, *batch: int) -> tuple[Any, ...]:
    a, b = product(i, *batch)
    return i.x(b.shape[-1]), a, b


def linear(i: Inputs, op: str) -> tuple[Any, ...]:
    x, weight = product(i)
    return x, i.x(*weight.shape[::-1]), i.x(weight.shape[1])


def convolution(i: Inputs, op: str) -> tuple[Any, ...]:
    x = i.image(rank_of(op))
    channels, kernel = x.shape[1], [i.pick(1, 3, 3)] * (x.ndim - 2)
    return x, i.x(channels, channels, *kernel), i.x(channels), i.pick(1, 1, 2), kernel[0] // 2


def attention(i: Inputs, op: str) -> tuple[Any, ...]:
    width = 4 if i.case.size == "tiny" else i.pick(32, 64)
    length = max(2, min(round(i.count / width / 4), i.pick(100, 300, 700)))
    shape = max(1, round(i.count / width / length / 8)), 4, length, width
    return i.x(*shape), i.x(*shape), i.x(*shape), {"is_causal": i.pick(True, False)}


def batch_norm(i: Inputs, op: str) -> tuple[Any, ...]:
    x = i.image()
    channels = x.shape[1]
    running = i.constant(channels), i.constant(channels)
    return x, *running, i.x(channels), i.x(channels), op != "batch_norm" or i.pick(True, False)


def group_norm(i: Inputs, op: str) -> tuple[Any, ...]:
    x = i.image()
    return x, 4, i.x(x.shape[1]), i.x(x.shape[1])


def grid_sample(i: Inputs, op: str) -> tuple[Any, ...]:
    x = i.image()
    return x, i.x(x.shape[0], *x.shape[2:], 2), {"align_corners": False}


def system(i: Inputs, op: str) -> tuple[Any, ...]:
    a = i.definite()
    b = i.x(*a.shape[:-1], 4)
    keywords = {"upper": False} if "triangular" in op else {}
    return *((b, a) if op == "cholesky_solve" else (a, b)), keywords


def ctc(i: Inputs, op: str) -> tuple[Any, ...]:
    steps = max(4, min(i.rows, 300))
    batch, length = max(1, round(i.count / steps / 30)), steps // 4
    targets = i.index(29, batch, length) + 1
    return i.x(steps, batch, 30), targets, [steps] * batch, [length] * batch


def bags(i: Inputs, op: str) -> tuple[Any, ...]:
    return i.index(i.rows, i.rows, 8), i.x(), {"mode": i.pick("sum", "mean", "max")}


def along(i: Inputs) -> tuple[Any, int, Any]:
    dim = i.dim()
    return i.x(), dim, i.index((i.rows, i.columns)[dim], i.rows, i.columns)


def slices(i: Inputs) -> tuple[Any, int, Any]:
    dim = i.dim()
    size = (i.rows, i.columns)[dim]
    return i.x(), dim, i.index(size, size)


def resize(i: Inputs, op: str) -> tuple[Any, ...]:
    mode = i.pick("nearest", "bilinear", "bicubic")
    return i.image(), {"scale_factor": i.pick(0.5, 1.5, 2.0), "mode": mode}


def shape(i: Inputs) -> tuple[int, int]:
    return i.rows, i.columns


def edges(i: Inputs) -> Any:
    return i.constant(i.columns).sort().values


calls("matmul mm", lambda i, op: product(i))
calls("bmm", lambda i, op: product(i, 4))
calls("addmm", lambda i, op: added(i))
calls("baddbmm addbmm", lambda i, op: added(i, 4))
calls("einsum", lambda i, op: ("bij,bjk->bik", *product(i, 4)))
calls("mv", lambda i, op: (i.x(), i.x(i.columns)))
calls("addmv", lambda i, op: (i.x(i.rows), i.x(), i.x(i.columns)))
calls("dot vdot", lambda i, op: (i.vector(), i.vector()))
calls("outer", lambda i, op: (i.x(i.rows), i.x(i.columns)))
calls("addr", lambda i, op: (i.x(), i.x(i.rows), i.x(i.columns)))
calls("kron", lambda i, op: (i.x(i.rows // 2, i.columns // 2), i.x(2, 2)))
calls("inner cdist", lambda i, op: (i.x(min(i.rows, 1500), 32), i.x(min(i.columns, 1500), 32)))
calls("pdist cov corrcoef", lambda i, op: (i.x(min(i.rows, 700), 32),))
calls("cross linalg.cross", lambda i, op: (i.x(i.rows * 99, 3), i.x(i.rows * 99, 3), {"dim": 1}))
calls("F.linear", linear)
calls("conv?d conv_transpose?d", convolution)
calls("F.scaled_dot_product_attention", attention)
calls("F.batch_norm F.instance_norm", batch_norm)
calls("F.group_norm", group_norm)
calls("F.layer_norm layer_norm", lambda i, op: (i.x(), [i.columns], i.x(i.columns), i.x(i.columns)))
calls("rms_norm", lambda i, op: (i.x(), [i.columns], i.x(i.columns)))
calls("F.local_response_norm", lambda i, op: (i.image(), 3))
calls("F.max_pool?d F.avg_pool?d avg_pool?d", lambda i, op: (i.image(rank_of(op)), i.pick(2, 3), 2))
calls("F.lp_pool?d", lambda i, op: (i.image(rank_of(op)), 2, 2))
calls("*adaptive_???_pool?d", lambda i, op: (i.image(rank_of(op)), i.pick(1, 3)))
calls("F.interpolate", resize)
calls("F.grid_sample", grid_sample)
calls("F.pad", lambda i, op: (i.image(), [1, 2, 2, 1], i.pick("constant", "reflect", "replicate")))
calls("F.unfold", lambda i, op: (i.image(), 3))
calls("pixel_shuffle channel_shuffle", lambda i, op: (i.image(), 2))
calls("F.dropout2d", lambda i, op: (i.image(),))
calls("prelu", lambda i, op: (i.x(), i.x(i.columns)))
calls("F.glu", lambda i, op: (i.x(i.rows, i.columns // 2 * 2),))
calls("F.threshold", lambda i, op: (i.x(), 0.5, 0))
calls("F.embedding", lambda i, op: (i.index(i.rows, i.rows), i.x()))
calls("F.embedding_bag", bags)
calls("F.one_hot", lambda i, op: (i.index(i.columns, i.rows), i.columns))
calls(
    "F.cross_entropy F.nll_loss F.multi_margin_loss",
    lambda i, op: (i.x(), i.index(i.columns, i.rows)),
)
calls("F.binary_cross_entropy* F.soft_margin_loss F.hinge_*", lambda i, op: (i.x(), i.constant()))
calls("F.multilabel_soft_margin_loss", lambda i, op: (i.x(), i.constant()))
calls("F.cosine_embedding_loss", lambda i, op: (i.x(), i.x(), i.constant(i.rows).sign()))
calls("F.ctc_loss", ctc)
calls("linalg.solve linalg.solve_ex linalg.solve_triangular linalg.lstsq cholesky_solve", system)
calls(
    "*cholesky* *inv *inv_ex inverse pinverse *det linalg.eig* *svd svdvals *qr",
    lambda i, op: (i.definite(),),
)
calls(
    "linalg.svdvals linalg.lu linalg.lu_factor* *matrix_rank linalg.cond",
    lambda i, op: (i.definite(),),
)
calls("*matrix_exp", lambda i, op: (i.x(*i.square_shape()),))
calls("*matrix_power", lambda i, op: (i.x(*i.square_shape()), 3))
calls("linalg.matrix_norm fft.*2 fft.*n", lambda i, op: (i.x(),))
calls(
    "stft",
    lambda i, op: (i.vector(), 16 if i.case.size == "tiny" else 400, {"return_complex": True}),
)
calls("gather", lambda i, op: along(i))
calls("take_along_dim", lambda i, op: (i.x(), i.index(i.columns, *shape(i)), 1))
calls("scatter scatter_add", lambda i, op: (*along(i), i.x()))
calls("scatter_reduce", lambda i, op: (*along(i), i.x(), i.pick("sum", "mean", "amax")))
calls("index_select", lambda i, op: slices(i))
calls("index_add index_copy", lambda i, op: (*slices(i), i.x()))
calls("index_fill", lambda i, op: (*slices(i), 1))
calls("take", lambda i, op: (i.x(), i.index(i.rows * i.columns, *shape(i))))
calls("index_put", lambda i, op: (i.x(), [i.index(i.rows, i.rows)], i.x(), i.pick(True, False)))
calls("Tensor.__getitem__", lambda i, op: (i.x(), i.pick(i.mask(), i.index(i.rows, i.rows))))
calls("masked_select", lambda i, op: (i.x(), i.mask()))
calls("masked_fill", lambda i, op: (i.x(), i.mask(), 1))
calls("masked_scatter", lambda i, op: (i.x(), i.mask(), i.x()))
calls("where", lambda i, op: (i.mask(), i.x(), i.x()))
calls("clamp", lambda i, op: (i.x(), 0, 1))
calls("topk kthvalue", lambda i, op: (i.x(), min(i.columns, i.pick(1, 5, 50))))
calls("quantile nanquantile", lambda i, op: (i.x(), 0.3, i.dim()))
calls("max min median nanmedian", lambda i, op: (i.x(), *i.pick([], [0], [1])))
calls(
    "unique unique_consecutive", lambda i, op: (i.vector(), {"return_inverse": i.pick(True, False)})
)
calls("searchsorted", lambda i, op: (edges(i), i.constant()))
calls("bucketize", lambda i, op: (i.constant(), edges(i)))
calls("isin", lambda i, op: (i.constant(), i.constant(20)))
calls("bincount histc histogram", lambda i, op: (i.vector(),))
calls("cat stack", lambda i, op: ([i.x(), i.x(), i.x()], i.dim()))
calls("hstack vstack dstack column_stack", lambda i, op: ([i.x(), i.x()],))
calls("flip", lambda i, op: (i.x(), [i.dim()]))
calls("roll", lambda i, op: (i.x(), 3, i.dim()))
calls("Tensor.repeat tile", lambda i, op: (i.x(), (2, 2)))
calls("repeat_interleave", lambda i, op: (i.x(), 2, i.dim()))
calls("transpose", lambda i, op: (i.x(), 0, 1))
calls("reshape", lambda i, op: (i.x(), (-1,)))
calls("split chunk", lambda i, op: (i.x(), i.rows // 2))
calls("diag diag_embed diagflat", lambda i, op: (i.x(i.columns),))
calls("Tensor.to", lambda i, op: (i.x(), i.pick(i.torch.float32, i.torch.float16, i.torch.int32)))
calls("polygamma special.polygamma", lambda i, op: (i.pick(1, 2), i.x()))
calls("zeros ones empty rand randn", lambda i, op: (shape(i), {"dtype": i.dtype}))
calls("full", lambda i, op: (shape(i), 2, {"dtype": i.dtype}))
calls("randint", lambda i, op: (100, shape(i), {"dtype": i.dtype}))
calls("arange randperm", lambda i, op: (round(i.count), {"dtype": i.dtype}))
calls("linspace", lambda i, op: (0, 1, round(i.count), {"dtype": i.dtype}))
calls("eye", lambda i, op: (i.columns, {"dtype": i.dtype}))
calls("tensor", lambda i, op: (i.values(*shape(i)).tolist(), {"dtype": i.dtype}))
calls("multinomial", lambda i, op: (i.x(), i.pick(1, 2), i.pick(True, False)))
calls("special.*polynomial*", lambda i, op: (i.x(), 5))
