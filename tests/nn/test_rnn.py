import pytest
from twins import as_in_torch, assert_both_raise, assert_close, counting

KINDS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("GRU", {}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 2}),
]


def flat(output, state):
    return [output, *(state if isinstance(state, tuple) else [state])]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_weights_masks_and_two_derivatives_are_those_of_torch_from_one_seed(kind, options, packed):
    def code(lib):
        lib.manual_seed(0)
        shared = {"batch_first": True, "dropout": 0.25, "bidirectional": True, "dtype": lib.float64}
        module = getattr(lib.nn, kind)(2, 3, 2, **shared, **options)
        x = lib.rand(3, 4, 2, dtype=lib.float64, requires_grad=True)
        if packed:
            output, state = module(lib.nn.utils.rnn.pack_padded_sequence(x, [2, 4, 2], True, False))
            results = flat(output.data, state)
        else:
            results = flat(*module(x))
        leaves = [x, *module.parameters()]
        first = lib.autograd.grad(sum((y * y).sum() for y in results), leaves, create_graph=True)
        second = lib.autograd.grad(sum((g * g).sum() for g in first), leaves)
        return repr(module), module.state_dict(), results, first, second

    assert_close(code)


@as_in_torch
def test_steps_beyond_the_end_of_a_sequence_cannot_overflow_into_its_gradient(lib):
    module = lib.nn.RNN(1, 1, nonlinearity="relu", bias=False)
    for weight in module.parameters():
        lib.nn.init.constant_(weight, 4)
    output, last = module(lib.nn.utils.rnn.pack_sequence([lib.zeros(100, 1), lib.ones(2, 1)]))
    last.sum().backward()
    return output.data, [weight.grad for weight in module.parameters()]


@pytest.mark.parametrize("kind", ["RNN", "GRU", "RNNCell", "GRUCell"])
def test_a_state_can_be_detached_in_place(kind):
    def code(lib):
        lib.manual_seed(0)
        found = getattr(lib.nn, kind)(2, 3, dtype=lib.float64)(
            counting(lib, *[2] * (2 if "Cell" in kind else 3))
        )
        return (found if "Cell" in kind else found[1]).detach_()

    assert_close(code)


@as_in_torch
def test_unpacking_gives_the_sequences_back(lib):
    rnn, parts = lib.nn.utils.rnn, [counting(lib, n, 2) for n in (1, 3, 2, 3)]
    packed = rnn.pack_sequence(parts, enforce_sorted=False)
    return packed, packed.long(), rnn.unpack_sequence(packed)


@pytest.mark.parametrize(
    "code",
    [
        lambda lib: lib.nn.GRU(2, 3, proj_size=1),
        lambda lib: lib.nn.LSTM(2, 3, proj_size=3),
        lambda lib: lib.nn.LSTM(2, 3.0),
        lambda lib: lib.nn.LSTM(2, 3, dropout=2),
        lambda lib: lib.nn.LSTM(2, 3)(lib.ones(2)),
        lambda lib: lib.nn.LSTM(2, 3)(lib.ones(1, 1, 2).double()),
        lambda lib: lib.nn.GRU(2, 3)(lib.ones(1, 2), lib.ones(1, 1, 3)),
        lambda lib: lib.nn.GRUCell(2, 3)(lib.ones(1, 2), lib.ones(2, 3)),
        lambda lib: lib.nn.utils.rnn.pad_sequence([]),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(code)
