"""Whole models, with the hub's weights where they are public and small enough, else seeded."""

from functools import partial

import numpy as np
import recording
import timm
import torch
import transformers as hf
from recording import CASES, case, cat, gradients, in_float64, normal, with_gradients

PROMPT = "The best way to learn how a framework works is"


def timm_model(name, pretrained=False):
    with in_float64():
        model = timm.create_model(name, pretrained=pretrained).eval()
    image = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(cat())[None]
    return with_gradients(model, model(image.double())), model.float()(image)


CASES["timm_resnet50"] = partial(timm_model, "resnet50.a1_in1k", pretrained=True)
CASES["timm_mobilenetv2"] = partial(timm_model, "mobilenetv2_100")
CASES["timm_vit"] = partial(timm_model, "vit_small_patch16_224")
CASES["timm_swin"] = partial(timm_model, "swin_tiny_patch4_window7_224")


def language_model(name, kind, text):
    model = kind.from_pretrained(name)
    inputs = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    output = model(**inputs, labels=inputs["input_ids"])
    return output.loss, with_gradients(model, output.logits)


def written(name):
    write = hf.pipeline("text-generation", name, device="cpu")
    return write(PROMPT, do_sample=False, max_new_tokens=40)


@case
def gpt2():
    name = "openai-community/gpt2"
    return language_model(name, hf.AutoModelForCausalLM, PROMPT), written(name)


@case
def bert():
    name, text = "google-bert/bert-base-uncased", "Paris is the [MASK] of France."
    filled = hf.pipeline("fill-mask", name, device="cpu")(text)
    return language_model(name, hf.AutoModelForMaskedLM, text), filled


@case
def t5():
    name, text = "google-t5/t5-small", "translate English to German: The house is wonderful."
    inputs = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    translated = hf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**inputs, num_beams=4)
    return language_model(name, hf.AutoModelForSeq2SeqLM, text), translated


def classified(name):
    look = hf.pipeline("image-classification", name, device="cpu")
    output = look.model(**look.image_processor(cat(), return_tensors="pt"))
    return look(cat()), with_gradients(look.model, output.logits)


CASES["vit"] = partial(classified, "google/vit-base-patch16-224")
CASES["swin"] = partial(classified, "microsoft/swin-tiny-patch4-window7-224")


@case
def detr():
    look = hf.pipeline("object-detection", "facebook/detr-resnet-50", device="cpu")
    found, single = look(cat()), look.model(**look.image_processor(cat(), return_tensors="pt"))
    small = look.image_processor(cat(), do_resize=False, return_tensors="pt").pixel_values
    with in_float64():
        double = look.model.double()(small.double())
    both = with_gradients(look.model, double.logits, double.pred_boxes)
    return found, single.logits, single.pred_boxes, both


@case
def vit_mae():
    model = hf.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base")
    inputs = hf.AutoImageProcessor.from_pretrained("facebook/vit-mae-base")(
        cat(), return_tensors="pt"
    )
    torch.manual_seed(0)
    output = model(**inputs)
    output.loss.backward()
    return output.loss, output.logits, output.mask, gradients(model)


def heard(name):
    time = np.arange(32000, dtype=np.float32) / 16000
    chirp = np.sin(2 * np.pi * (200 + 300 * time) * time) * 0.3 + normal(32000).numpy() * 0.01
    listen = hf.pipeline("automatic-speech-recognition", name, device="cpu")
    inputs = dict(listen.feature_extractor(chirp, sampling_rate=16000, return_tensors="pt"))
    options = {}
    if listen.model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[listen.model.config.decoder_start_token_id]])
        options = {"generate_kwargs": {"max_new_tokens": 8}}
    return listen(chirp, **options), with_gradients(listen.model, listen.model(**inputs).logits)


CASES["whisper"] = partial(heard, "openai/whisper-tiny")
CASES["wav2vec2"] = partial(heard, "facebook/wav2vec2-base-960h")

if __name__ == "__main__":
    recording.main()
