"""Models of the transformers library, unmodified and at full size. The weights are made up."""

from collections.abc import Callable
from typing import Any

from racing import steps
from racing.framework import serve_as_torch, torch
from racing.kit import Kit
from racing.workload import Group, Trial

group = Group("transformers")

WORDS = 30_000  # fewer than either vocabulary has
NEW_TOKENS = 32


def pretend_pretrained(kit: Kit, name: str, **settings: Any) -> Any:
    """Each class's default configuration is that of its best-known checkpoint."""
    serve_as_torch()
    import transformers

    kind = getattr(transformers, name)
    return kit.load(kind(kind.config_class(**settings))).eval()


def inference(forward: Callable[[Any], Any], make_input: Callable[[], Any]) -> Trial:
    return Trial(steps.alternate(torch.no_grad()(forward), lambda: (make_input(),)))


@group.add("gpt2_generate")
def gpt2(kit: Kit) -> Trial:
    model = pretend_pretrained(kit, "GPT2LMHeadModel")

    def write(prompt: Any) -> Any:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)

    return inference(write, lambda: kit.integers(WORDS, 1, 16))


@group.add("bert_infer", tolerance=1e-4)
def bert(kit: Kit) -> Trial:
    model = pretend_pretrained(kit, "BertModel")
    return inference(lambda text: model(text).to_tuple(), lambda: kit.integers(WORDS, 1, 128))


@group.add("vit_infer", tolerance=1e-4)
def vit(kit: Kit) -> Trial:
    model = pretend_pretrained(kit, "ViTForImageClassification", num_labels=1000)
    return inference(lambda image: model(image).logits, lambda: kit.normal(1, 3, 224, 224))


@group.add("detr_infer", tolerance=1e-4)
def detr(kit: Kit) -> Trial:
    model = pretend_pretrained(kit, "DetrForObjectDetection", num_labels=91)

    def detect(image: Any) -> Any:
        found = model(image)
        return found.logits, found.pred_boxes

    return inference(detect, lambda: kit.normal(1, 3, 800, 1066))
