"""Cases for the ops that split, stack, tile and build matrices around diagonals."""

from __future__ import annotations

from functools import partial

from refflow.core.dispatch.op import OPS
from refflow.ops.shape.view_copies import COPIES
from refflow.oracle.case import Named, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import FLOATS, Draw, given, index
from refflow.oracle.cases.rules import GENERATORS, Cases, cases, invalid, rule
from refflow.oracle.cases.shape.views import BOX, SOME_DTYPES

moves = partial(examples, dtypes=SOME_DTYPES, finite=True)

moves(
    "split_with_sizes unsafe_split_with_sizes",
    lambda x: [call(x(2, 5), [2, 0, 3], 1), call(x(0, 2), [0])],
    lambda x: [call(x(5), [2, 2])],
)
moves(
    "unsafe_split unsafe_chunk",
    lambda x: [call(x(2, 5), 2, 1), call(x(3), 7)],
    lambda x: [call(x(5), 0), call(x(), 1)],
)
moves(
    "tensor_split",
    lambda x: [
        call(x(2, 7), 3, 1),
        call(x(2), 4),
        call(x(6), [4, 1, -1, 9]),
        call(x(5), index(1, 3)),
        call(x(0, 2), 2),
    ],
    lambda x: [call(x(3), 0), call(x(), 1), call(x(3), 1, 1), call(x(3), given([1.0]))],
)
moves(
    "hsplit vsplit dsplit",
    lambda x: [call(x(2, 4, 2), 2), call(x(*BOX), [1, 2]), call(x(4), 2), call(x(0, 2, 2), 2)],
    lambda x: [call(x(3, 3, 3), 2), call(x(), 1), call(x(*BOX), 0)],
)
moves(
    "Tensor.unfold",
    lambda x: [
        call(x(2, 7), 1, 3, 2),
        call(x(5, 2), 0, 2, 3),
        call(x(3), -1, 0, 1),
        call(x(), 0, 1, 1),
        call(x(0, 3), 1, 2, 1),
    ],
    lambda x: [call(x(3), 0, 4, 1), call(x(3), 0, 1, 0), call(x(3), 1, 1, 1)],
)
moves("ravel alias_copy", lambda x: [call(x(*BOX)), call(x()), call(x(0, 2))])
moves(
    "unflatten",
    lambda x: [call(x(2, 6), 1, (3, -1)), call(x(4, 1), -2, (1, 4)), call(x(0, 2), 0, (3, 0))],
    lambda x: [call(x(6), 0, (4, 2)), call(x(6), 0, ()), call(x(6), 1, (6,))],
)
moves(
    "swapdims swapaxes",
    lambda x: [call(x(*BOX), 0, -1), call(x(), 0, 0)],
    lambda x: [call(x(2), 0, 1)],
)
moves(
    "adjoint Tensor.H",
    lambda x: [call(x(2, 3)), call(x(*BOX)), call(x(0, 2))],
    lambda x: [call(x(2))],
)
moves(
    "atleast_1d atleast_2d atleast_3d",
    lambda x: [call(x(2, 3)), call(x()), call(x(3), x()), call([x(0), x(*BOX)])],
)
moves(
    "broadcast_tensors",
    lambda x: [call(x(3, 1), x(2)), call(x(), x(0), x(2, 1))],
    lambda x: [call(x(2), x(3))],
)
moves(
    "broadcast_like",
    lambda x: [
        call(x(3, 1), x(*BOX)),
        call(x(3), x(*BOX), (0, 2)),
        call(x(2, 1, 4), x(*BOX), (1,)),
    ],
    lambda x: [call(x(2), x(*BOX)), call(x(4), x(*BOX), (0, 2))],
)
moves(
    "meshgrid",
    lambda x: [
        call(x(2), x(3), indexing="ij"),
        call([x(2), x(), x(3)], indexing="xy"),
        call(x(0), indexing="xy"),
    ],
    lambda x: [
        call(x(2, 2), indexing="ij"),
        call(x(2), indexing="yx"),
        call(x(2), index(1), indexing="ij"),
    ],
)
moves(
    "cartesian_prod",
    lambda x: [call(x(2), x(3)), call(x(2)), call(x(2), x(0), x(1))],
    lambda x: [call(x(2, 2))],
)
moves(
    "combinations",
    lambda x: [call(x(4)), call(x(3), 3, True), call(x(2), 3), call(x(2), 0)],
    lambda x: [call(x(2, 2)), call(x(2), -1)],
)
moves(
    "hstack vstack dstack column_stack",
    lambda x: [
        call([x(2, 3), x(2, 3)]),
        call([x(2), x(2)]),
        call([x(), x()]),
        call([x(*BOX)]),
        call([x(2), index(1, 2)]),
    ],
    lambda x: [call([]), call([x(2, 3), x(3, 2)])],
)
moves(
    "tile",
    lambda x: [call(x(2, 3), (2,)), call(x(2), (2, 1, 2)), call(x(), (0,))],
    lambda x: [call(x(2), (-1,))],
)
moves(
    "repeat_interleave",
    lambda x: [
        call(x(2, 3), index(2, 0, 1), 1),
        call(x(2, 3), 2),
        call(x(2, 3), 0, 0),
        call(x(2), index(3)),
        call(x(), 2),
        call(index(1, 0, 2)),
        call(x(0), index()),
    ],
    lambda x: [
        call(x(2), -1),
        call(x(2), index(1, -1)),
        call(x(2), index(1, 1, 1)),
        call(x(2), index(1, 1), output_size=3),
    ],
)
moves(
    "roll",
    lambda x: [call(x(*BOX), (1, -5), (0, 2)), call(x(2, 3), 2), call(x(0, 2), 1, 0), call(x(), 1)],
    lambda x: [call(x(2, 3), (1, 1), 0), call(x(2), 1, 1)],
)
moves(
    "rot90",
    lambda x: [call(x(*BOX), 1, (2, 0)), *(call(x(2, 3), k) for k in (0, 2, -1))],
    lambda x: [call(x(2)), call(x(2, 2), 1, (0, -2))],
)
moves("flipud fliplr", lambda x: [call(x(*BOX)), call(x(3)), call(x(0, 2))], lambda x: [call(x())])
moves(
    "diag diagflat diag_embed",
    lambda x: [call(x(3), 1), call(x(2, 3), -1), call(x(0)), call(x(2, 3), 5)],
)
moves(
    "diag_embed",
    lambda x: [call(x(2, 3), -1, 2, 0)],
    lambda x: [call(x(2), 0, 1, 1), call(x(2), 0, 0, 2)],
)
moves(
    "block_diag",
    lambda x: [call(x(2, 3), x(1, 2)), call(x(), x(2), index(1, 2)), call(x(0, 2), x(1, 1))],
    lambda x: [call(x(*BOX))],
)
examples(
    "tril triu",
    lambda x: [call(x(*BOX), 1), call(x(4, 2), -1), call(x(2, 2), 9), call(x(0, 3))],
    lambda x: [call(x(2))],
    SOME_DTYPES,
)
moves(
    "Tensor.fill_diagonal_",
    lambda x: [call(x(3, 4), 1), call(x(7, 2), 1, True), call(x(2, 2, 2), 0)],
    lambda x: [call(x(2), 1), call(x(*BOX), 1)],
)
moves(
    "slice_copy",
    lambda x: [call(x(2, 6), 1, 1, -1, 2), call(x(3))],
    lambda x: [call(x(3), 0, 0, 2, 0)],
)
moves(
    "select_scatter",
    lambda x: [call(x(3, 4), x(3), 1, -2), call(x(2), x(), 0, 1)],
    lambda x: [call(x(3, 4), x(4), 1, 0), call(x(2), x(), 0, 2)],
)
moves(
    "slice_scatter",
    lambda x: [call(x(2, 5), x(2, 2), 1, 1, None, 2), call(x(2), x(2))],
    lambda x: [call(x(3), x(2))],
)
moves(
    "diagonal_scatter",
    lambda x: [call(x(3, 4), x(2), 2), call(x(*BOX), x(3, 2), 0, 2, 0)],
    lambda x: [call(x(3, 3), x(2))],
)
moves(
    "as_strided_scatter",
    lambda x: [call(x(6), x(2, 2), (2, 2), (1, 2), 1), call(x(2), x(), (), ())],
    lambda x: [call(x(3), x(2), (2,), (3,))],
)

for _view, _copy in COPIES.items():  # A copying op takes the same arguments as its view.
    GENERATORS[OPS[_copy]] = GENERATORS[OPS[_view]]
GENERATORS[OPS["view_copy"]] = GENERATORS[OPS["Tensor.view"]]


@cases("tril_indices triu_indices")
def _triangle(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(3, 4), call(4, 2, -1), call(2, 2, 5), call(0, 3))
    yield from rule("dtypes", call(3, 3, dtype=Named("int32")))
    yield from invalid(call(-1, 2))


examples("Tensor.__reversed__", lambda x: [call(x(3, 2)), call(x()), call(x(0))])
examples("detach_", lambda x: [call(x(3)), call(x())], differentiable=False)
examples(
    "Tensor.resize",
    lambda x: [call(x(2, 3), 3, 2), call(x(2, 3), 6), call(x(0, 2), 3, 0)],
    lambda x: [call(x(2, 3), 4), call(x(2, 3), -1)],
    FLOATS,
)
examples(
    "Tensor.resize_as",
    lambda x: [call(x(2, 3), x.but(grad=False)(3, 2)), call(x(), x.but(grad=False)(1, 1))],
    lambda x: [call(x(2, 3), x(4))],
    FLOATS,
)
examples(
    "slice_inverse",
    lambda x: [call(x(2, 3), x(2, 3)), call(x(2, 3), x.but(grad=False)(2, 3), 1, 0, 3)],
    lambda x: [call(x(2), x(4), 0, 1, 3)],
)


@cases("Tensor.resize_ resize_as_ Tensor.set_ Tensor.is_set_to")
def _resizing(draw: Draw, op: str) -> Cases:
    """Yields only sizes that fit the old storage, since new elements are uninitialized."""
    for shape in [(3, 2), (4,), (), (0, 5)]:
        yield from rule(
            "plain", call(draw(2, 3), shape if op == "Tensor.resize_" else draw(*shape))
        )


@cases("Tensor.type")
def _type(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(draw(2), Named("int32")), call(draw(2), "torch.DoubleTensor"))
    yield from rule(
        "options", call(draw(2), Named("HalfTensor")), call(draw(2), "torch.FloatTensor")
    )
    yield from invalid(call(draw(2), "Float"))


@cases("Tensor.new asarray")
def _from_data(draw: Draw, op: str) -> Cases:
    model = [draw.but("int32")(2)] if op == "Tensor.new" else []
    yield from rule(
        "plain", call(*model, [[1, 2], [3, 4]]), call(*model, []), call(*model, index(1))
    )
    yield from invalid(call(*model, [[1], [2, 3]]))


@cases("frombuffer")
def _buffer(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(bytes(range(8)), dtype=Named("int16")))
    yield from rule("options", call(bytes(range(8)), dtype=Named("uint8"), count=3, offset=2))
    yield from invalid(call(bytes(3), dtype=Named("int16")))
