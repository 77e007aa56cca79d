"""Small seeded models of timm, torchvision and transformers. Nothing is downloaded."""

import copy
import tempfile
from functools import partial

import recording
import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch
import transformers as hf
from recording import CASES, case, cat, gradients, in_float64, normal, tokens, with_gradients
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BLOCKS = {**LAYERS, "intermediate_size": 48}
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BOTH_HALVES = {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
TIMM = {
    "resnet50": {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)},
    "mobilenetv2_035": {},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2, "embed_dim": 48},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "window_size": 4,
        "embed_dim": 12,
        "depths": (2, 2),
        "num_heads": (2, 3),
    },
}


def timm_model(name):
    model = timm.create_model(name, num_classes=5, **TIMM[name]).eval()
    return with_gradients(model, model(normal(2, 3, 64, 64)))


CASES |= {f"timm_{name.split('_')[0]}": partial(timm_model, name) for name in TIMM}


@case
def timm_transforms_and_training():
    """Augmentation, Mixup, stochastic depth and an optimizer that is written with `_foreach`."""
    import random

    import numpy as np

    random.seed(0)
    np.random.seed(0)
    augment = timm.data.create_transform(64, is_training=True, auto_augment="rand-m9", re_prob=1)
    images = torch.stack([augment(cat()), timm.data.create_transform(64)(cat())])
    images, labels = timm.data.Mixup(num_classes=5)(images, torch.tensor([1, 3]))
    options = TIMM["vit_tiny_patch16_224"]
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, drop_path_rate=0.5, **options)
    optimizer = timm.optim.create_optimizer_v2(model, "nadamw", lr=0.01, eps=0.01, foreach=True)
    average = timm.utils.ModelEmaV3(model, decay=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        timm.loss.SoftTargetCrossEntropy()(model(images), labels).backward()
        optimizer.step()
        average.update(model)
    return images, average(images)


@case
def torchvision_boxes_follow_their_image():
    image = tv_tensors.Image(transforms.functional.pil_to_tensor(cat()))
    boxes = tv_tensors.BoundingBoxes([[90, 40, 300, 200]], format="XYXY", canvas_size=(300, 451))
    steps = v2.ToDtype(torch.float32, scale=True), v2.RandomResizedCrop(32), v2.RandomRotation(20)
    image, boxes = v2.Compose([*steps, v2.RandomHorizontalFlip(1)])(image, boxes)
    kinds = [type(x).__name__ for x in (image, boxes, image + 1, image.clone(), boxes.to("cpu"))]
    return image, boxes, boxes.canvas_size, kinds


@case
@in_float64()
def moco():
    """Two steps against a queue of negatives, with keys from a momentum encoder."""
    query = timm.create_model("resnet50", num_classes=16, zero_init_last=False, **TIMM["resnet50"])
    key = copy.deepcopy(query).requires_grad_(False)
    normalize = torch.nn.functional.normalize
    queue, losses = normalize(torch.randn(16, 32), dim=0), []
    optimizer = torch.optim.SGD(query.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    for step in range(2):
        views = torch.rand(2, 8, 3, 64, 64)
        q = normalize(query(views[0]), dim=1)
        with torch.no_grad():
            for own, slow in zip(query.parameters(), key.parameters(), strict=True):
                slow.data = slow.data * 0.9 + own.data * 0.1
            order = torch.randperm(8)
            k = normalize(key(views[1][order]), dim=1)[torch.argsort(order)]
        positive = torch.einsum("nc,nc->n", [q, k]).unsqueeze(-1)
        logits = torch.cat([positive, torch.einsum("nc,ck->nk", [q, queue.clone()])], 1) / 0.2
        losses.append(torch.nn.functional.cross_entropy(logits, torch.zeros(8, dtype=torch.long)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        queue[:, 8 * step : 8 * step + 8] = k.T
    return losses, queue, gradients(query), torch.nn.utils.parameters_to_vector(key.parameters())


def reloaded(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, **options)


def trained(model, **inputs):
    """A pass with dropout on, after a round trip through a checkpoint."""
    model = reloaded(model).train()
    output = model(**inputs)
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits, "gradients": gradients(model)}


def text():
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[0, -3:] = 0
    return {"input_ids": tokens(2, 9), "attention_mask": mask, "labels": tokens(2, 9)}


def generated(model, prompt):
    ways = {"do_sample": False}, {"num_beams": 3}, {"do_sample": True, "top_k": 9, "top_p": 0.9}
    return [model.eval().generate(prompt, max_new_tokens=6, **way) for way in ways]


def language_model(kind, **options):
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **WORDS, **options))
    return trained(model, **text()), generated(model, tokens(2, 4))


CASES["gpt2"] = partial(language_model, "gpt2", **LAYERS)
CASES["llama"] = partial(language_model, "llama", **BLOCKS, num_key_value_heads=1)
CASES["mamba"] = partial(language_model, "mamba", **BLOCKS)
CASES["mixtral"] = partial(language_model, "mixtral", **BLOCKS, num_key_value_heads=1)


@case
def bert():
    return trained(hf.BertForMaskedLM(hf.BertConfig(**BLOCKS, **WORDS)), **text())


@case
def bert_pipeline():
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat down".split()  # noqa: SIM905
    tokenizer = hf.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    model = hf.BertForMaskedLM(hf.BertConfig(**BLOCKS, vocab_size=len(words))).eval()
    fill = hf.pipeline("fill-mask", model, tokenizer=tokenizer, device="cpu")
    return fill(["the [MASK] sat", "the cat sat [MASK] down"], batch_size=2, top_k=2)


@case
def a_checkpoint_keeps_bfloat16():
    model = reloaded(hf.BertModel(hf.BertConfig(**BLOCKS, **WORDS)).bfloat16(), dtype="auto")
    return str(model.dtype), model.config.to_dict()["dtype"], str(model(tokens(1, 3))[0].dtype)


@case
def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **WORDS, decoder_start_token_id=0))
    return trained(model, **text()), generated(model, tokens(2, 4))


@case
def detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=6, num_labels=3, **BOTH_HALVES
    )
    model = hf.DetrForObjectDetection(config)
    processor = hf.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.3, 0.6, 0.4, 0.1]])
    labels = [{"class_labels": torch.tensor([0, 2]), "boxes": boxes}] * 2
    inputs = processor([cat(), cat().rotate(90, expand=True)], return_tensors="pt")
    return dict(inputs), trained(model, **inputs, labels=labels)


@case
def vit_mae():
    decoder = {f"decoder_{name}": value for name, value in BLOCKS.items()}
    config = hf.ViTMAEConfig(image_size=32, patch_size=8, norm_pix_loss=True, **BLOCKS, **decoder)
    return trained(hf.ViTMAEForPreTraining(config), pixel_values=normal(2, 3, 32, 32))


@case
def swin():
    config = hf.SwinConfig(
        image_size=64, embed_dim=12, depths=[2, 2], num_heads=[2, 3], window_size=4
    )
    model = hf.SwinForImageClassification(config)
    return trained(model, pixel_values=normal(2, 3, 64, 64), labels=torch.tensor([0, 1]))


@case
def whisper():
    config = hf.WhisperConfig(
        d_model=32, max_source_positions=50, decoder_start_token_id=1, **WORDS, **BOTH_HALVES
    )
    listen = hf.WhisperFeatureExtractor(chunk_length=1)
    heard = listen(normal(9000).numpy(), sampling_rate=16000, return_tensors="pt")
    return trained(hf.WhisperForConditionalGeneration(config), **heard, labels=tokens(1, 5))


@case
def wav2vec2():
    front = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    config = hf.Wav2Vec2Config(**BLOCKS, **WORDS, **front, mask_time_prob=0, layerdrop=0)
    return trained(hf.Wav2Vec2ForCTC(config), input_values=normal(2, 800), labels=tokens(2, 5))


if __name__ == "__main__":
    recording.main()
