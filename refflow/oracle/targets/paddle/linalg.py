"""Paddle's spellings of products, factorisations, norms and Fourier transforms."""

from refflow.oracle.targets.spelling import Choices, Table, alike, formula, function, tensors

_NORM = {"dim": "axis", "keepdim": "keepdim"}
_SCALING = Choices(
    {None: "backward", "backward": "backward", "forward": "forward", "ortho": "ortho"}
)


def _transforms(suffix: str, **renamed: str) -> Table:
    names = [f"fft.{kind}fft{suffix}" for kind in ("", "i", "r", "ir", "h", "ih")]
    return {op: function(op, **renamed, norm="norm").converting(norm=_SCALING) for op in names}


SPELLINGS: Table = {
    **alike("input other", "matmul inner kron"),
    **alike("input mat2", "mm bmm"),
    **alike("input tensor", "dot"),
    **alike("input vec", "mv"),
    **alike("input vec2", "outer"),
    **alike("input mat1 mat2", "addmm", beta="beta", alpha="alpha"),
    **alike("input batch1 batch2", "baddbmm", beta="beta", alpha="alpha"),
    **alike("input", "trace inverse corrcoef:linalg.corrcoef matrix_exp:linalg.matrix_exp"),
    "tensordot": function("tensordot", "a b", dims="axes").when(
        lambda given: not tensors("dims")(given)  # Paddle reads a tensor as a list of axes.
    ),
    "einsum": formula("paddle.einsum(*{args})").when(
        lambda given: isinstance(given["args"][0], str) and not isinstance(given["args"][1], list)
    ),
    "cross": function("cross", "input other", dim="axis").when(
        lambda given: given["dim"] is not None
    ),
    "linalg.cross": function("linalg.cross", "input other", dim="axis").passing(axis=-1),
    "linalg.vecdot": function("linalg.vecdot", "x y", dim="axis"),
    "linalg.multi_dot": function("linalg.multi_dot", "tensors"),
    "vander": function("vander", "x", N="n", increasing="increasing"),
    "cov": function(
        "linalg.cov", correction="ddof", fweights="fweights", aweights="aweights"
    ).converting(correction=Choices({0: False, 1: True})),
    "matrix_power": function("linalg.matrix_power", "input n"),
    **alike("A", "linalg.inv linalg.svdvals det:linalg.det slogdet:compat.slogdet"),
    **alike("input", "linalg.cholesky cholesky_inverse:linalg.cholesky_inverse", upper="upper"),
    "cholesky_solve": function("linalg.cholesky_solve", "input input2", upper="upper"),
    "linalg.solve": function("linalg.solve", "A B", left="left"),
    "linalg.solve_triangular": function(
        "linalg.triangular_solve", "A B", upper="upper", unitriangular="unitriangular"
    ),
    "linalg.lu_factor": function("linalg.lu", "A", pivot="pivot"),
    "linalg.qr": function("linalg.qr", "A", mode="mode").when(lambda given: given["mode"] != "r"),
    "linalg.householder_product": function("linalg.householder_product", "input tau"),
    "linalg.svd": function("linalg.svd", "A", full_matrices="full_matrices").passing(
        full_matrices=True
    ),
    **alike("input", "linalg.eig linalg.eigvals"),
    **alike("input", "linalg.eigh linalg.eigvalsh", UPLO="UPLO"),
    "linalg.matrix_rank": function(
        "linalg.matrix_rank", tol="tol", hermitian="hermitian", atol="atol", rtol="rtol"
    ),
    "linalg.pinv": function("linalg.pinv", rcond="rcond", hermitian="hermitian"),
    "linalg.cond": function("linalg.cond", p="p"),
    "linalg.vector_norm": function("linalg.vector_norm", "x", ord="p", **_NORM, dtype="dtype"),
    "linalg.matrix_norm": function("linalg.matrix_norm", ord="p", **_NORM),
    "dist": function("dist", "input other", p="p"),
    "cdist": function("cdist", "x1 x2", p="p", compute_mode="compute_mode"),
    "pdist": function("pdist", p="p"),
    "renorm": function("renorm", "input p dim maxnorm"),
    **_transforms("", n="n", dim="axis"),
    **_transforms("2", s="s", dim="axes"),
    **_transforms("n", s="s", dim="axes"),
    **alike("input", "fft.fftshift fft.ifftshift", dim="axes"),
    **alike("n", "fft.fftfreq fft.rfftfreq", d="d", dtype="dtype"),
}
