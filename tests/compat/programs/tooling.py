"""What is built around models: trainers, adapters, optimizers and ways to generate."""

import tempfile
from functools import partial

import recording
import timm.optim
import torch
import transformers as hf
from recording import CASES, case, gradients, normal, tokens
from tiny import BLOCKS, WORDS, reloaded, text

CASES.clear()  # of `tiny`


@case
def trainer_with_lora():
    """The `Trainer`, which runs on accelerate, is resumed from its own checkpoint."""
    import peft

    base = hf.BertForSequenceClassification(hf.BertConfig(**BLOCKS, **WORDS))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    data = [{"input_ids": row, "labels": int(row[0]) % 2} for row in tokens(16, 6)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "use_cpu": True}
        arguments = hf.TrainingArguments(folder, max_steps=3, save_steps=2, **options)
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        loss = trainer.train().training_loss
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        return loss, trainer.predict(data).predictions


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**BLOCKS, **WORDS)).eval()


def generated(options):
    return llama().generate(tokens(1, 5), max_new_tokens=6, **options)


WAYS = {
    "static_cache": {"cache_implementation": "static"},
    "penalties": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words_ids": [[6, 7]]},
    "typical": {"do_sample": True, "typical_p": 0.8, "min_p": 0.01, "num_return_sequences": 2},
    "sampled_beams": {"do_sample": True, "num_beams": 2},
    "lookup": {"prompt_lookup_num_tokens": 2},
    "guided": {"guidance_scale": 2.0},
}
CASES |= {f"generate_{name}": partial(generated, options) for name, options in WAYS.items()}


@case
def generate_assisted():
    return generated({"assistant_model": llama()})


@case
def checkpointed_on_a_device_map():
    model = reloaded(llama(), device_map="cpu", attn_implementation="eager").train()
    model.gradient_checkpointing_enable()
    model(**text()).loss.backward()
    return gradients(model)


def optimized(name):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 5)
    )
    optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(normal(2, 3, 4, 4)).square().sum().backward(create_graph=name == "adahessian")
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


# Those that are left out need NVIDIA's Apex or bitsandbytes.
for name in timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*"]):
    CASES[f"optimizer_{name}"] = partial(optimized, name)

if __name__ == "__main__":
    recording.main()
