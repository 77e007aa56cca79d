import pytest
from twins import assert_close


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_trains_as_that_of_torch_from_one_seed(batch_first, norm_first):
    def code(lib):
        lib.manual_seed(0)
        options = {"batch_first": batch_first, "norm_first": norm_first, "dtype": lib.float64}
        model = lib.nn.Transformer(4, 2, 2, 2, 6, 0.25, "gelu", **options)
        src, tgt = lib.rand(2, 3, 3, 4, dtype=lib.float64)
        causal = model.generate_square_subsequent_mask(3, dtype=lib.float64)
        padding = lib.arange(3) > lib.arange(3)[:, None]
        optimizer, losses = lib.optim.SGD(model.parameters(), 0.1, 0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            y = model(src, tgt, tgt_mask=causal, src_key_padding_mask=padding)
            losses.append(loss := ((y - tgt) ** 2).mean())
            loss.backward()
            optimizer.step()
        return repr(model), losses, model.state_dict()

    assert_close(code)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("padding", [[0, 0, 1], [0, 1, 0]])
def test_in_inference_the_padding_holds_what_it_does_in_torch(nested, padding):
    def code(lib):
        lib.manual_seed(0)
        layer = lib.nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, dtype=lib.float64)
        encoder = lib.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
        x = lib.rand(2, 3, 4, dtype=lib.float64)
        with lib.no_grad():
            return encoder(x, src_key_padding_mask=lib.tensor([padding, [0, 0, 0]]).bool())

    assert_close(code)


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "add_bias_kv": True}, {"bias": False}])
def test_attention_draws_the_weights_and_masks_of_torch(options):
    def code(lib):
        lib.manual_seed(0)
        heads = lib.nn.MultiheadAttention(
            4, 2, 0.25, batch_first=True, dtype=lib.float64, **options
        )
        q, k, v = (lib.rand(2, 3, width, dtype=lib.float64) for width in (4, heads.kdim, 4))
        return list(heads.state_dict().items()), heads(q, k, v)

    assert_close(code)
