"""An example of everything that people pickle whole, in either library, and a use for each."""

import inspect
import re
from functools import partial
from unittest import mock

import distribution_families
import torch

EXAMPLES = {}
"""By name: `make(library)`, and `use(library, made)`, which returns something to compare."""

ARGUMENTS = {
    **dict.fromkeys(["in_features", "num_features", "in_channels", "num_channels", "d_model"], 4),
    **dict.fromkeys(["normalized_shape", "input_size", "hidden_size", "embed_dim"], 4),
    **dict.fromkeys(["in1_features", "in2_features", "dim_feedforward"], 4),
    **dict.fromkeys(["kernel_size", "groups", "size", "num_groups", "norm_type", "nhead"], 2),
    **dict.fromkeys(["upscale_factor", "downscale_factor", "num_heads", "output_size"], 2),
    **dict.fromkeys(["out_features", "out_channels", "num_embeddings", "n_classes"], 6),
    **dict.fromkeys(["embedding_dim", "num_classes"], 4),
    "cutoffs": [2],
    "padding": 1,
    "value": 1.5,
    "threshold": 0.5,
    "dim": 1,
    "unflattened_size": [2, 2],
}


def classes(module, base):
    found = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    return [name for name, x in found.items() if inspect.isclass(x) and issubclass(x, base)]


def layer(lib, name, **options):
    if name in ("RNN", "LSTM", "GRU"):
        return getattr(lib.nn, name)(4, 4, **options)
    if name in ("TransformerEncoder", "TransformerDecoder"):
        return getattr(lib.nn, name)(layer(lib, name + "Layer", **options), 2)
    parameters = inspect.signature(getattr(torch.nn, name)).parameters.values()
    needed = {
        p.name: ARGUMENTS[p.name]
        for p in parameters
        if p.default is p.empty and p.name in ARGUMENTS
    }
    for pattern, more in {
        "Fractional": {"output_size": 2},
        "Upsampl": {"scale_factor": 2},
        "Fold": {"output_size": 3},
        "Transformer": {"d_model": 4, "nhead": 2, "dim_feedforward": 4, "dropout": 0.0},
        "Transformer$": {"num_encoder_layers": 1, "num_decoder_layers": 1},
        "LinearCrossEntropy": {"num_classes": 4},
    }.items():
        needed |= more if re.match(pattern, name) else {}
    return getattr(lib.nn, name)(**needed | options)


def inputs(lib, name):
    rank = int(name[-2]) if re.search("[123]d$", name) else 1
    rank = 2 if re.search("Pixel|Unfold", name) else rank
    x, y, z = (lib.rand(3, 4, *[4] * rank) for _ in range(3))
    a, b, labels = x[..., 0], y[..., 0], lib.tensor([1, 0, 3])
    signs = lib.tensor([1.0, -1, 1])
    if "Unpool" in name:
        return getattr(lib.nn.functional, f"max_pool{rank}d")(x, 2, return_indices=True)
    for pattern, given in {
        "^Embedding": (labels[None],),
        "Cell": (a,),
        "^(NLL|CrossEntropy|MultiMargin|AdaptiveLog|LinearCross)": (a, labels),
        "MultiLabelMargin": (a, labels[:, None].repeat(1, 4)),
        "CTC": (x.log_softmax(2), labels[:1].repeat(4, 1), [3] * 4, [1] * 4),
        "CosineEmbedding": (a, b, signs),
        "MarginRanking": (a[:, 0], b[:, 0], signs),
        "Triplet|Gaussian|Multihead": (x, y, z),
        "Loss|Distance|Similarity|^Bilinear": (a, b),
        "Decoder|Transformer$": (x, y),
    }.items():
        if re.search(pattern, name):
            return given
    return (x,)


def train(lib, module, name="Linear"):
    """Runs a module in both modes, and reloads its state."""
    output = module(*inputs(lib, name))
    first = output[0] if isinstance(output, tuple) else output
    if first.requires_grad:
        first.backward(lib.rand(first.shape))
    grads = [each.grad for each in module.parameters()]
    module.load_state_dict(module.state_dict())
    return output, grads, module.state_dict(), module.eval()(*inputs(lib, name)), repr(module)


def add_module(label, make, like="Linear"):
    EXAMPLES[label] = make, partial(train, name=like)


def data_parallel_on_cpu(lib):
    """As it is built on a machine without a GPU."""
    with mock.patch.object(lib.cuda, "is_available", lambda: False):
        return lib.nn.DataParallel(lib.nn.Linear(4, 4))


ABSTRACT = "^(Module|Parameter|Container|DataParallel|NLLLoss2d)|Base$"
for name in classes(torch.nn, torch.nn.Module):
    if not re.search(ABSTRACT, name):
        add_module(name, partial(layer, name=name), name)

for name, options in [
    ("Conv2d", {"padding": "same", "padding_mode": "reflect", "dilation": 3}),
    ("Conv1d", {"padding": 1, "padding_mode": "circular", "bias": False}),
    ("LazyConv2d", {"padding": 1, "padding_mode": "replicate"}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
    ("RNN", {"nonlinearity": "relu", "bias": False}),
    ("BatchNorm1d", {"affine": False, "track_running_stats": False}),
    ("InstanceNorm1d", {"affine": True, "track_running_stats": True}),
    ("MultiheadAttention", {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True}),
    ("TransformerEncoderLayer", {"activation": "gelu", "norm_first": True}),
    ("TransformerDecoderLayer", {"activation": "gelu", "bias": False}),
    ("TransformerEncoder", {"batch_first": True}),
    ("EmbeddingBag", {"mode": "max", "padding_idx": 0}),
    ("CrossEntropyLoss", {"label_smoothing": 0.1, "reduction": "none"}),
]:
    add_module(f"{name} with {', '.join(options)}", partial(layer, name=name, **options), name)


def hook(module, *seen, **named):
    """Any kind of hook, which changes nothing."""


def hooked(lib):
    module = lib.nn.Linear(4, 4)
    module.handles = [
        module.register_forward_pre_hook(hook, with_kwargs=True),
        module.register_forward_hook(hook, always_call=True),
        module.register_full_backward_pre_hook(hook),
        module.register_state_dict_pre_hook(hook),
        module.register_state_dict_post_hook(hook),
        module.register_load_state_dict_pre_hook(hook),
        module.register_load_state_dict_post_hook(hook),
    ]
    return module


def without_hooks(lib, module):
    before = train(lib, module)
    for handle in module.handles:
        handle.remove()
    return before, {name: len(x) for name, x in vars(module).items() if "_hooks" in name}


def pruned(lib, module):
    prune = __import__(f"{lib.__name__}.nn.utils.prune", fromlist=["_"])
    prune.l1_unstructured(module, "weight", 0.25)
    prune.ln_structured(module, "weight", 1, 2, 0)
    prune.random_unstructured(module, "bias", 1)
    return module


def containers(lib):
    nn = lib.nn
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    module[0].listed = nn.ModuleList([nn.ModuleDict({"a": nn.Tanh()}), module[1]])
    module[0].numbers = nn.ParameterList([lib.ones(2), 3])
    module[0].named = nn.ParameterDict({"b": lib.ones(1), "a": 3})
    module[0].register_buffer("scratch", lib.ones(1), persistent=False)
    module[0].kept = nn.Buffer(lib.ones(1))
    return module


EXAMPLES["hooks"] = hooked, without_hooks
add_module("containers", containers)
add_module("pruned", lambda lib: pruned(lib, lib.nn.Linear(4, 4)))
add_module("weight_norm", lambda lib: lib.nn.utils.weight_norm(lib.nn.Linear(4, 4)))
add_module("spectral_norm", lambda lib: lib.nn.utils.spectral_norm(lib.nn.Linear(4, 4)))
add_module("DataParallel", data_parallel_on_cpu)
add_module("AveragedModel", lambda lib: lib.optim.swa_utils.AveragedModel(lib.nn.Linear(4, 4)))
add_module(
    "LSTM with weight_norm",
    lambda lib: lib.nn.utils.weight_norm(layer(lib, "LSTM"), "weight_hh_l0"),
)


def parametrized(lib, name, kind="Linear", tensor="weight", **options):
    module = layer(lib, kind)
    return getattr(lib.nn.utils.parametrizations, name)(module, tensor, **options)


ONLY_REFFLOW_SAVES = {
    "parametrized weight_norm": (partial(parametrized, name="weight_norm"), "Linear"),
    "parametrized spectral_norm": (partial(parametrized, name="spectral_norm"), "Linear"),
    "parametrized orthogonal": (partial(parametrized, name="orthogonal"), "Linear"),
    "parametrized LSTM": (lambda lib: parametrized(lib, "weight_norm", "LSTM", "weight_hh_l0"), ""),
    "parametrized twice": (
        lambda lib: lib.nn.utils.parametrizations.weight_norm(
            parametrized(lib, "spectral_norm", "Conv1d"), "bias"
        ),
        "Conv1d",
    ),
}
for name, (make, like) in ONLY_REFFLOW_SAVES.items():
    add_module(name, make, like)
for name in ("weight_norm", "spectral_norm", "orthogonal"):
    EXAMPLES[f"the list of {name}"] = (
        lambda lib, name=name: parametrized(lib, name).parametrizations.weight,
        lambda lib, made: made(),
    )


def descend(lib, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = sum((x - 3).square().sum() for g in optimizer.param_groups for x in g["params"])
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    return optimizer.param_groups


def optimizer(lib, name, **options):
    made = getattr(lib.optim, name)([lib.nn.Parameter(lib.rand(2, 3))], **options)
    descend(lib, made)
    return made


def sparse_step(lib, optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    lib.nn.functional.embedding(lib.tensor([1]), weight, sparse=True).square().sum().backward()
    optimizer.step()
    return weight


def sparse_adam(lib):
    sparse_step(lib, made := lib.optim.SparseAdam([lib.nn.Parameter(lib.rand(2, 3))]))
    return made


for name in classes(torch.optim, torch.optim.Optimizer):
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"lr": 0.1, "max_iter": 2}}.get(name, {})
    EXAMPLES[name] = partial(optimizer, name=name, **options), descend
EXAMPLES["SparseAdam"] = sparse_adam, sparse_step
del EXAMPLES["Optimizer"]


def halving(epoch):
    return 0.5**epoch


SCHEDULERS = {
    **dict.fromkeys(["ConstantLR", "LinearLR", "PolynomialLR"], ()),
    **dict.fromkeys(["LambdaLR", "MultiplicativeLR"], (halving,)),
    **dict.fromkeys(["StepLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts"], (3,)),
    "MultiStepLR": ([1, 4],),
    "ExponentialLR": (0.9,),
    "ReduceLROnPlateau": ("min", 0.5, 1),
    "CyclicLR": (0.1, 0.5, 2),
    "OneCycleLR": (0.5, 20),
}


def follow(lib, scheduler):
    rates = []
    for _ in range(4):
        descend(lib, scheduler.optimizer)
        scheduler.step(*[1.0] * hasattr(scheduler, "patience"))
        rates.append(scheduler.get_last_lr())
    scheduler.load_state_dict(scheduler.state_dict())
    return rates, scheduler.optimizer.param_groups


def scheduler(lib, name, **options):
    kinds, sgd = lib.optim.lr_scheduler, optimizer(lib, "SGD", momentum=0.9)
    if name == "SWALR":
        made = lib.optim.swa_utils.SWALR(sgd, 0.05, **options)
    elif name in SCHEDULERS:
        made = getattr(kinds, name)(sgd, *SCHEDULERS[name], **options)
    else:
        parts = [kinds.ConstantLR(sgd), kinds.StepLR(sgd, 2)]
        made = (
            kinds.SequentialLR(sgd, parts, [6]) if "Seq" in name else kinds.ChainedScheduler(parts)
        )
    follow(lib, made)
    return made


for name in classes(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler):
    EXAMPLES[name] = partial(scheduler, name=name), follow
del EXAMPLES["LRScheduler"]
for name, key, values in [
    ("SWALR", "anneal_strategy", ["cos", "linear"]),
    ("CyclicLR", "mode", ["triangular2", "exp_range"]),
    ("OneCycleLR", "anneal_strategy", ["linear"]),
]:
    for value in values:
        EXAMPLES[f"{name} {value}"] = partial(scheduler, name=name, **{key: value}), follow


def distribution(lib, name):
    return distribution_families.build(lib, name, dtype="float32", grad=False)[0]


def ask(lib, d):
    """Samplers may draw differently, so the point is one that PyTorch has drawn."""
    torch.manual_seed(0)
    point = lib.tensor(distribution(torch, type(d).__name__).sample().numpy())
    questions = [
        lambda lib: d.log_prob(point),
        lambda lib: d.expand((2, *d.batch_shape)).log_prob(point),
        lambda lib: d.support.check(point),
        lambda lib: tuple(d.sample((2,)).shape),
        lambda lib: d.mean,
        lambda lib: d.variance,
        lambda lib: d.entropy(),
        lambda lib: d.cdf(point),
    ]
    return [distribution_families.attempt(each, lib) for each in questions]


for name in distribution_families.FAMILIES:
    EXAMPLES[name] = partial(distribution, name=name), ask

TRANSFORMS = {
    "Affine": lambda lib, d: (lib.tensor(1.0), 2.0, 1),
    "Power": lambda lib, d: (lib.tensor(2.0),),
    "Reshape": lambda lib, d: ((3,), (3, 1)),
    "Compose": lambda lib, d: ([d.ExpTransform(), d.SigmoidTransform().inv],),
    "Independent": lambda lib, d: (d.ExpTransform(), 1),
    "Cat": lambda lib, d: ([d.ExpTransform(), d.TanhTransform()], 0, [1, 2]),
    "Stack": lambda lib, d: ([d.ExpTransform()] * 3,),
    "CumulativeDistribution": lambda lib, d: (d.Normal(0.0, 1.0),),
}


def transform(lib, name):
    arguments = TRANSFORMS.get(name.removesuffix("Transform"), lambda lib, d: ())
    return getattr(lib.distributions, name)(*arguments(lib, lib.distributions))


def there_and_back(lib, t):
    y = t(x := -lib.rand(3, 3) if "Compose" in type(t).__name__ else lib.rand(3, 3))
    slope = distribution_families.attempt(lambda lib: t.log_abs_det_jacobian(x, y), lib)
    return y, t.inv(y), slope, t.codomain.check(y), t.domain.event_dim


for name in classes(torch.distributions, torch.distributions.Transform):
    EXAMPLES[name] = partial(transform, name=name), there_and_back
del EXAMPLES["Transform"]


def dataset(lib):
    data = lib.utils.data
    whole = data.TensorDataset(lib.arange(6.0), lib.arange(6))
    return data.Subset(whole, [4, 0]) + data.StackDataset(lib.arange(2.0), lib.arange(2))


def loader(lib):
    generator = lib.Generator().manual_seed(3)
    return lib.utils.data.DataLoader(dataset(lib), 2, shuffle=True, generator=generator)


def generator(lib):
    lib.randn(1, generator=(made := lib.Generator().manual_seed(17)))
    return made


def scaled(lib, scaler):
    sgd = optimizer(lib, "SGD")
    scaler.scale(sgd.param_groups[0]["params"][0].sum()).backward()
    scaler.step(sgd)
    scaler.update()
    return scaler.state_dict()


def scaler(lib):
    scaled(lib, made := lib.amp.GradScaler("cpu", 4.0, growth_interval=2))
    return made


def packed(lib):
    return lib.nn.utils.rnn.pack_sequence([lib.ones(1), lib.ones(2)], enforce_sorted=False)


def constraints(lib):
    c = lib.distributions.constraints
    made = [c.real, c.positive, c.simplex, c.real_vector, c.unit_interval, c.boolean, c.one_hot]
    made += [c.interval(0, 2), c.integer_interval(0, 2), c.less_than(1), c.greater_than_eq(1)]
    made += [c.half_open_interval(0, 1), c.nonnegative_integer, c.multinomial(2), c.lower_cholesky]
    return [*made, c.cat([c.real, c.positive], 0, [1, 1]), c.stack([c.real, c.positive])]


EXAMPLES |= {
    "dataset": (dataset, lambda lib, made: list(made)),
    "DataLoader": (loader, lambda lib, made: [list(made), list(made)]),
    "WeightedRandomSampler": (
        lambda lib: lib.utils.data.WeightedRandomSampler([1, 2, 3], 4),
        lambda lib, made: list(made),
    ),
    "DistributedSampler": (
        lambda lib: lib.utils.data.DistributedSampler(dataset(lib), 2, 1),
        lambda lib, made: list(made),
    ),
    "Generator": (generator, lambda lib, made: (made.initial_seed(), lib.randn(3, generator=made))),
    "LinearCrossEntropyOptions": (
        lambda lib: lib.nn.LinearCrossEntropyOptions(batch_chunk_size=2, chunking_method=None),
        lambda lib, made: (made.batch_chunk_size, made.chunking_method, made.acc_policy),
    ),
    "GradScaler": (scaler, scaled),
    "PackedSequence": (packed, lambda lib, made: lib.nn.utils.rnn.pad_packed_sequence(made)),
    "constraints": (constraints, lambda lib, made: [c.check(lib.eye(2)) for c in made]),
    "incompatible keys": (
        lambda lib: lib.nn.Linear(1, 1).load_state_dict({}, strict=False),
        lambda lib, made: made.missing_keys,
    ),
}
