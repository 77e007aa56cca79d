"""Models of the transformers library, unmodified and at full size. The weights are made up."""

from collections.abc import Callable
from functools import partial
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


def llama_decoding(kit: Kit, is_compiled: bool) -> Trial:
    """A model with the sizes of SmolLM2-135M, in bfloat16."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    words = {"vocab_size": 49_152, "tie_word_embeddings": True}
    model = pretend_pretrained(kit, "LlamaForCausalLM", **sizes, **heads, **words).bfloat16()
    if is_compiled and kit.side.compiler:
        model.forward = torch.compile(model.forward)

    def write(prompt: Any) -> Any:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        options = {"output_logits": True, "return_dict_in_generate": True}
        text = model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths, **options)
        return text.logits[0]  # Rounding to 16 bits may lead the two sides to other words later.

    return inference(write, lambda: kit.integers(WORDS, 1, 16))


group.add("llama_generate", tolerance=5e-2)(partial(llama_decoding, is_compiled=False))
group.add("llama_generate_compiled", tolerance=5e-2)(partial(llama_decoding, is_compiled=True))
