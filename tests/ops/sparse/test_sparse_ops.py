import copy
import io
import pickle

import numpy as np
import pytest
import torch

import refflow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# `s` and `t` are sparse 4 x 5 matrices, `d` is a dense one, and `w` is a dense 5 x 3 matrix.
EVERY_LAYOUT = """
    s; s.clone(); s.float(); s.long(); s.t(); s.mT; s.to_sparse(); s.to_sparse_csr()
    s.to_sparse_csc(); s.to_dense(); s.to_dense(masked_grad=False); -s; s * 2; 2 * s; s / 4; s ** 2
    s * d; d * s; s * d[0]; s * d[0, 0]; s * t; s + t; s.add(t, alpha=3); s - t; d + s; d - s
    s.abs().sqrt(); s.relu(); s.isnan(); s.sum(); s.sum(0, keepdim=True); s.sum(1); s[1]; s[-1, 2]
    s[:, 3]; s @ w; s @ w[:, 0]; d.t() @ s; d[:, 0] @ s; s @ t.t(); lib.mm(s, w); lib.mv(s, d[0])
    lib.addmm(d[:, :3], s, w, beta=2, alpha=3); lib.addmv(d[:, 0], s, d[0]); s @ lib.stack([w, -w])
    lib.nn.functional.linear(d, s, d[:, 0]); lib.nn.functional.linear(s, d); lib.zeros_like(s)
    s.clone().mul_(3); s.clone().add_(t); d.clone().add_(s, alpha=2); s.clone().zero_()
    s.norm(); s.index_select(1, lib.tensor([4, 0, 4])); s.narrow_copy(1, 1, 3); s.unbind(0)[2]
    s.sin()
"""
ONLY_COO = """
    lib.cat([s, t]); lib.cat([s, t], 1); lib.stack([s, t], 1); s.unsqueeze(2); s.permute(1, 0)
    lib.bmm(lib.stack([s, t]), lib.stack([w, -w])); s.broadcast_to((2, 4, 5)); s.clone().t_()
"""
WITHOUT_DENSE_FORM = """
    lib.sparse.mm(s, w); lib.sparse.mm(s, t.t()); lib.sparse.addmm(d[:, :3], s, w, alpha=2)
    lib.sparse.sum(s); lib.sparse.sum(s, 1); lib.sparse.softmax(s, 1); lib.sparse.log_softmax(s, 0)
    d.sparse_mask(t.detach().to_sparse_csr()); lib.hspmm(s, w); lib.smm(s, w); s.coalesce().values()
    lib.sparse.mm(s.to_sparse_csr(), w, "mean"); lib.sparse.mm(s.to_sparse_csr(), w, "amax")
    lib.sparse.sampled_addmm(s.to_sparse_csr(), d, w @ w.t(), beta=2); d.to_sparse(1)
    lib.sparse.softmax(d.to_sparse(1), 0); lib.sparse.sum(d.to_sparse(1), 1)
    d.relu().to_sparse_csc()
    lib.sparse_coo_tensor([[0, 2, 0]], d[:3], (3, 5)); lib.cat([d.to_sparse(1)] * 2, 1)
    lib.sparse_csr_tensor([0, 1, 3], [1, 0, 2], d[0, :3]); lib.stack([d, d]).to_sparse_csr()
    lib.sparse.spdiags(d[:2].detach(), lib.tensor([1, -2]), (4, 5)); lib.sparse_coo_tensor((2, 3))
"""


def listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def operands(lib, layout):
    rng = np.random.default_rng(0)

    def sparse():  # It is unsorted, and has repeated indices.
        indices = np.stack([rng.integers(0, 3, 12), rng.integers(0, 5, 12)])
        made = lib.sparse_coo_tensor(indices, rng.normal(size=12), (4, 5))
        return (
            made.to_dense() if layout == "strided" else made.to_sparse(layout=getattr(lib, layout))
        )

    d, w = lib.tensor(rng.normal(size=(4, 5))), lib.tensor(rng.normal(size=(5, 3)))
    return {
        name: x.requires_grad_() for name, x in zip("stdw", (sparse(), sparse(), d, w), strict=True)
    }


def values(x):
    return np.array(x.detach().to_dense().tolist())


def gradients(lib, result, given):
    dense = result.to_dense()
    weights = lib.arange(1, dense.numel() + 1).view(dense.shape)
    return lib.autograd.grad((dense * weights).sum(), list(given.values()), allow_unused=True)


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc"])
def test_ops_and_their_gradients_agree_with_the_dense_ones(layout):
    for text in listed(EVERY_LAYOUT) + listed(ONLY_COO) * (layout == "sparse_coo"):
        sparse, dense = operands(refflow, layout), operands(refflow, "strided")
        found, wanted = (eval(text, {"lib": refflow, **given}) for given in (sparse, dense))
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), text
        np.testing.assert_allclose(values(found), values(wanted), atol=1e-6, err_msg=text)
        if not wanted.requires_grad or "zero_" in text:
            continue
        # The gradient of a sparse result, like that of a sparse operand, covers only its entries.
        pairs = gradients(refflow, found, sparse), gradients(refflow, wanted, dense)
        for x, ours, theirs in zip(dense.values(), *pairs, strict=True):
            assert (ours is None) == (theirs is None), text
            if ours is not None:
                stored = values(x) != 0
                np.testing.assert_allclose(
                    values(ours)[stored], values(theirs)[stored], atol=1e-5, err_msg=text
                )


@pytest.mark.parametrize("text", listed(WITHOUT_DENSE_FORM))
def test_sparse_functions_agree_with_torch(text):
    ours, theirs = operands(refflow, "sparse_coo"), operands(torch, "sparse_coo")
    found, wanted = eval(text, {"lib": refflow, **ours}), eval(text, {"lib": torch, **theirs})
    assert found.layout.name == str(wanted.layout).removeprefix("torch.")
    np.testing.assert_allclose(values(found), values(wanted), atol=1e-12)
    try:
        expected = gradients(torch, wanted, theirs)
    except RuntimeError:  # PyTorch has no gradient for this one.
        return
    for a, b in zip(gradients(refflow, found, ours), expected, strict=True):
        if b is not None:
            np.testing.assert_allclose(values(a), values(b), atol=1e-10)


@pytest.mark.parametrize("text", ["s @ w", "lib.sparse.mm(s, w)", "s * 2", "d + s", "s.sum()"])
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_leaf_accumulates_the_gradient_that_it_gets_in_torch(text, layout):
    def gradient(lib):
        given = operands(lib, layout)
        for _ in range(2):
            eval(text, {"lib": lib, **given}).to_dense().sum().backward()
        return str(given["s"].grad.layout).rpartition(".")[2], values(given["s"].grad).round(9)

    np.testing.assert_equal(gradient(refflow), gradient(torch))


def test_products_can_be_differentiated_twice():
    def layer(weights, x):
        matrix = refflow.sparse_coo_tensor([[0, 2, 0, 1], [1, 0, 1, 1]], weights, (3, 2))
        return refflow.sparse.mm(refflow.sparse.softmax(matrix * matrix, 0), x) + matrix @ x

    inputs = [refflow.randn(size, dtype=refflow.float64).requires_grad_() for size in (4, (2, 3))]
    assert refflow.autograd.gradcheck(layer, inputs)
    assert refflow.autograd.gradgradcheck(layer, inputs)


@pytest.mark.parametrize("width", [1, 7, 16, 33, 64, 150])
@pytest.mark.parametrize("layout", [refflow.sparse_coo, refflow.sparse_csr, refflow.sparse_csc])
def test_the_c_kernel_multiplies_integers_exactly(width, layout):
    refflow.manual_seed(width)
    indices = refflow.stack([refflow.randint(0, 90, (20000,)), refflow.randint(0, 300, (20000,))])
    weights, x = refflow.randint(-3, 4, (20000,)).float(), refflow.randint(-3, 4, (300, width))
    matrix = refflow.sparse_coo_tensor(indices, weights, (100, 300))
    for each in (matrix, matrix.coalesce()):
        with refflow.set_backend("fast"):
            found = each.to_sparse(layout=layout) @ x.float()
        assert found.equal((matrix.to_dense().long() @ x).float())


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc"])
def test_printing_is_that_of_torch(layout):
    ours, theirs = (repr(operands(lib, layout)["s"]) for lib in (refflow, torch))
    assert ours.replace("refflow.", "").split() == theirs.replace("torch.", "").split()


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc"])
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(("writer", "reader"), [(refflow, torch), (torch, refflow)])
def test_checkpoints_carry_sparse_tensors_both_ways(writer, reader, layout, is_zip):
    x, file = operands(writer, layout)["s"].detach(), io.BytesIO()
    writer.save([x, writer.nn.Parameter(x)], file, _use_new_zipfile_serialization=is_zip)
    plain, parameter = reader.load(io.BytesIO(file.getvalue()))
    assert plain.layout is parameter.layout is getattr(reader, layout)
    assert isinstance(parameter, reader.nn.Parameter) and parameter.requires_grad
    np.testing.assert_equal(values(plain), values(x))


def test_a_module_converts_copies_loads_and_trains_its_sparse_tensors():
    given, module = operands(refflow, "sparse_coo"), refflow.nn.Module()
    module.register_buffer("graph", given["s"].detach().to_sparse_csr())
    module.weight = refflow.nn.Parameter(given["t"].detach())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        other.float().graph.zero_()
        assert other.graph._nnz() == 0 < module.graph._nnz()
        other.load_state_dict(module.state_dict())
        assert other.weight.dtype is refflow.float32 and isinstance(
            other.weight, refflow.nn.Parameter
        )
        refflow.testing.assert_close(other.graph, module.graph.float())
    before = values(module.weight)
    refflow.sparse.sum(module.weight).backward()
    refflow.optim.SGD(module.parameters(), lr=0.5).step()
    np.testing.assert_allclose(values(module.weight), before - 0.5 * (before != 0))


def test_a_custom_function_can_use_sparse_tensors_in_its_backward():
    class Product(refflow.autograd.Function):
        @staticmethod
        def forward(ctx, matrix, x):
            ctx.save_for_backward(matrix)
            return matrix @ x

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.saved_tensors[0].t() @ grad

    given = operands(refflow, "sparse_coo")
    assert refflow.autograd.gradcheck(lambda x: Product.apply(given["s"].detach(), x), [given["w"]])


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("s.cos()", NotImplementedError, r"cos\(\): .*sparse_coo"),
        ("s + 1", NotImplementedError, "number"),
        ("s.values()", RuntimeError, "coalesce"),
        ("s.numpy()", TypeError, "to_dense"),
        ("s @ d", RuntimeError, "cannot be multiplied"),
        ("s.mul_(2)", RuntimeError, "leaf"),
        ("lib.sparse_coo_tensor([[3]], [1.0], (3,))", RuntimeError, "index 3 is out of range"),
        ("lib.sparse_coo_tensor([[0, 1]], [1.0], (3,))", RuntimeError, "values must have shape"),
        ("lib.sparse_csr_tensor([0, 2], [0], [1.0])", RuntimeError, "must rise"),
        (
            "lib.sparse_csr_tensor([0, 2], [1, 0], [1, 2], check_invariants=True)",
            RuntimeError,
            "sort",
        ),
    ],
)
def test_misuse_names_its_cause(text, error, message):
    with pytest.raises(error, match=message):
        eval(text, {"lib": refflow, **operands(refflow, "sparse_coo")})


def test_in_place_ops_change_the_tensor_and_its_aliases():
    x = operands(refflow, "sparse_coo")["s"].detach()
    before, alias = values(x), x.detach()
    x *= 2
    x.div_(4).neg_()
    np.testing.assert_allclose(values(alias), before / -2)
    refflow.nn.functional.relu(x, inplace=True)
    np.testing.assert_allclose(values(x), np.maximum(before / -2, 0))
    dense = refflow.ones(4, 5).copy_(x)
    np.testing.assert_allclose(values(dense), values(x), 1e-6)


def test_sparse_products_follow_autocast_and_function_transforms():
    matrix, x = refflow.tensor([[0.0, 2.0], [3.0, 4.0]]), refflow.ones(3, 2, 2)
    sparse = matrix.to_sparse()
    assert refflow.vmap(sparse.mm)(x).equal(matrix @ x)
    assert refflow.func.jvp(sparse.mm, (x[0],), (matrix,))[1].equal(matrix @ matrix)
    with refflow.autocast("cpu"):
        assert (sparse @ x[0]).dtype is refflow.bfloat16
