"""Libraries for text, audio and time series."""

import tempfile

import numpy as np
import torch
from recording import case, descend, main, normal, tokens, with_gradients
from torch import nn


@case
def transformers_beside_torchao():
    import accelerate
    import torchao  # noqa: F401
    from safetensors.torch import load_file
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    with accelerate.init_empty_weights():
        assert GPT2LMHeadModel(config).device.type == "meta"
    accelerator, x = accelerate.Accelerator(cpu=True, dynamo_backend="eager"), tokens(2, 6)
    compiled = accelerator.prepare(GPT2LMHeadModel(config))
    losses = descend(compiled.parameters(), lambda: compiled(x, labels=x).loss)
    with tempfile.TemporaryDirectory() as folder:
        accelerator.save_model(accelerator.unwrap_model(compiled, keep_torch_compile=False), folder)
        return losses, sorted(load_file(f"{folder}/model.safetensors"))


@case
def sentence_transformers():
    from sentence_transformers import SentenceTransformer, util

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A cat sits on the mat.", "Stocks fell today.", "The kitten is on a rug."]
    vectors = model.encode(texts, convert_to_tensor=True)
    return vectors, util.semantic_search(vectors[:1], vectors)


@case
def x_transformers():
    import x_transformers as xt

    layers = xt.Decoder(dim=32, depth=2, heads=2, rotary_pos_emb=True, ff_glu=True, attn_flash=True)
    model = xt.AutoregressiveWrapper(
        xt.TransformerWrapper(num_tokens=50, max_seq_len=16, attn_layers=layers)
    )
    return descend(model.parameters(), lambda: model(tokens(2, 8))), model.generate(tokens(1, 3), 5)


@case
def einops():
    import einops
    from einops.layers.torch import EinMix, Rearrange, Reduce

    mix = EinMix("b t c -> b t d", "c d", "d", c=12, d=5)
    patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
    model, x = nn.Sequential(patches, mix, Reduce("b t d -> b d", "max")), normal(2, 3, 4, 4)
    packed, _ = einops.pack([x, einops.repeat(x[:, 0, 0], "b w -> b 2 w")], "b * w")
    return with_gradients(model, model(x)), packed


@case
def vector_quantize_pytorch():
    import vector_quantize_pytorch as vq

    kinds = vq.VectorQuantize(4, 8), vq.ResidualVQ(dim=4, num_quantizers=2, codebook_size=8)
    return [list(kind(normal(2, 20, 4))) for kind in (*kinds, vq.FSQ([5, 4, 3, 3]))]


@case
def torchaudio():
    from torchaudio import functional, models, transforms

    wave = normal(1, 4000) / 4
    kinds = (
        transforms.MelSpectrogram(n_mels=32),
        transforms.MFCC(),
        transforms.Resample(16000, 11025),
    )
    conformer = models.Conformer(16, 2, 32, 1, 7)
    encoded, _ = conformer(normal(2, 10, 16), torch.tensor([10, 7]))
    filtered = functional.lowpass_biquad(wave, 16000, 1000.0), functional.overdrive(wave)
    return [kind(wave) for kind in kinds], filtered, with_gradients(conformer, encoded)


@case
def speechbrain():
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
    from speechbrain.nnet.RNN import LiGRU

    features = Fbank(n_mels=16)(normal(2, 4000))
    speaker = ECAPA_TDNN(16, lin_neurons=8, channels=[16] * 4 + [48], attention_channels=8).eval()
    recurrent = LiGRU(8, features.shape)
    return with_gradients(speaker, speaker(features)), recurrent(features)[0]


@case
def julius():
    import julius

    x = normal(2, 2000)
    return (
        julius.resample_frac(x, 5, 3),
        julius.split_bands(x, 16000, 3),
        julius.fft_conv1d(x[None], normal(3, 2, 65)),
    )


@case
def pytorch_forecasting():
    import pandas
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    table = pandas.DataFrame({"y": np.random.rand(30), "time": range(30), "group": "a"})
    series = TimeSeriesDataSet(
        table,
        "time",
        "y",
        ["group"],
        max_encoder_length=6,
        max_prediction_length=2,
        time_varying_unknown_reals=["y"],
    )
    model = TemporalFusionTransformer.from_dataset(series, hidden_size=8)
    x, _ = next(iter(series.to_dataloader(batch_size=4)))
    return with_gradients(model, model(x).prediction)


@case
def gluonts():
    import tempfile

    import pandas
    from gluonts.torch import DeepAREstimator

    series = [{"start": pandas.Period("2020-01-01", "D"), "target": np.random.rand(40).astype("f")}]
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_epochs": 1, "default_root_dir": folder, "enable_progress_bar": False}
        estimator = DeepAREstimator(
            "D",
            3,
            hidden_size=8,
            batch_size=4,
            num_batches_per_epoch=2,
            lags_seq=[1, 2],
            trainer_kwargs=options,
        )
        return next(iter(estimator.train(series).predict(series))).samples


if __name__ == "__main__":
    main()
