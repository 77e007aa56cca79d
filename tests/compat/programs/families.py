"""Many architectures, with no code for any one of them: each default configuration is shrunk."""

import inspect
from functools import partial

import recording
import timm
import torch
import transformers as hf
from recording import CASES, in_float64, normal, tokens, with_gradients

TEXT = """
    albert bart bloom canine codegen cohere convbert deberta deberta-v2 distilbert electra falcon
    falcon_mamba fnet gemma gemma2 gemma3_text gpt_bigcode gpt_neox gpt_oss gptj longformer longt5
    m2m_100 marian mistral mobilebert mpnet mpt mt5 olmo2 opt pegasus phi phi3 qwen2 qwen3 qwen3_moe
    roberta roformer stablelm starcoder2 t5gemma2 xlm-roberta
"""
VISION = """
    beit clip conditional_detr convnext convnextv2 deit dinov2 dpt focalnet glpn hiera poolformer
    pvt segformer siglip swinv2 videomae yolos
"""
SPEECH = """
    audio-spectrogram-transformer data2vec-audio hubert moonshine sew speech_to_text unispeech
    wav2vec2-bert wav2vec2-conformer wavlm
"""
TIMM = """
    cait_xxs24_224 convnext_atto densenet121 edgenext_xx_small efficientnet_b0 ghostnet_050
    legacy_xception mobilenetv3_small_050 mobilevit_xxs poolformer_s12 regnetx_002
    xcit_nano_12_p16_224
"""

SIZES = {
    1: "encoder_layers decoder_layers num_decoder_layers bos_token_id decoder_start_token_id",
    2: """
        num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads num_hidden_layers num_layers n_layer n_layers num_experts_per_tok
        eos_token_id
    """,
    0: "pad_token_id",
    4: "num_experts num_local_experts",
    8: "rotary_dim num_queries",
    16: "head_dim d_kv projection_dim moe_intermediate_size",
    32: "hidden_size d_model n_embd dim",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim",
    99: "vocab_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config):
    settings, changes = config.to_dict(), {}
    for name, value in settings.items():
        if isinstance(part := getattr(config, name, None), hf.PreTrainedConfig):
            changes[name] = part if name == "backbone_config" else shrunk(part)
        elif name == "depths":
            changes[name] = [min(depth, 2) for depth in value]
        elif name == "conv_dim":
            changes[name] = [16] * len(value)
        elif name in SMALL and type(value) is int and "depths" not in settings:
            changes[name] = SMALL[name]
    return type(config)(**changes)


def inputs(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    given = {}
    if model.main_input_name == "input_ids":
        given["input_ids"] = tokens(2, 12)
        given["attention_mask"] = (torch.arange(12) < torch.tensor([[9], [12]])).long()
    if model.main_input_name == "pixel_values" or hasattr(model, "logit_scale"):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 128)
        side = side if isinstance(side, int) else 224
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        given["pixel_values"] = normal(2, *frames, 3, side, side)
    elif model.main_input_name == "input_values":
        is_spectrogram = hasattr(config, "time_stride")
        shape = (config.max_length, config.num_mel_bins) if is_spectrogram else [4000]
        given["input_values"] = normal(2, *shape)
    elif model.main_input_name == "input_features":
        given["input_features"] = normal(2, 64, getattr(config, "feature_projection_input_dim", 80))
    return given | ({"decoder_input_ids": tokens(2, 5)} if "decoder_input_ids" in takes else {})


def family(kind):
    model = hf.AutoModel.from_config(shrunk(hf.AutoConfig.for_model(kind))).eval()
    return with_gradients(model, model(**inputs(model))[0])


@in_float64()
def timm_family(name):
    model = timm.create_model(name, num_classes=10).eval()
    return with_gradients(model, model(normal(2, 3, 224, 224).double()))


CASES |= {kind: partial(family, kind) for kind in (TEXT + VISION + SPEECH).split()}
CASES |= {f"timm_{name}": partial(timm_family, name) for name in TIMM.split()}

if __name__ == "__main__":
    recording.main()
