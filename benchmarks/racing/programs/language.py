"""Language models and taggers on text of changing length."""

import itertools
from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, mlp, program

nn, F = torch.nn, torch.nn.functional


@program(1e-3)
def text_classifier(kit: Kit) -> Step:
    layer = nn.TransformerEncoderLayer(96, 4, 256, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = kit.load(nn.ModuleList([nn.Embedding(4000, 96), encoder, nn.Linear(96, 5)]))
    texts = itertools.cycle([kit.integers(4000, 16, length) for length in (23, 57, 38, 45)])
    labels = kit.integers(5, 16)

    def loss() -> Any:
        text = next(texts)
        hidden = encoder(model[0](text), src_key_padding_mask=text < 400)
        return F.cross_entropy(model[2](hidden.mean(1)), labels, label_smoothing=0.1)

    return minimizing(loss, model.parameters())


@program(1e-3)
def beam_search(kit: Kit) -> Step:
    parts = nn.Embedding(3000, 128), nn.LSTMCell(128, 256), nn.Linear(256, 3000)
    embedding, cell, output = kit.load(nn.ModuleList(parts))

    @torch.no_grad()
    def search() -> Any:
        words, scores, state = torch.arange(5)[:, None], torch.zeros(5), None
        for _ in range(20):
            state = cell(embedding(words[:, -1]), state)
            scores, best = (scores[:, None] + output(state[0]).log_softmax(1)).flatten().topk(5)
            beams = best // 3000
            words = torch.cat([words[beams], best[:, None] % 3000], 1)
            state = state[0][beams], state[1][beams]
        return scores

    return search


@program(1e-3)
def conditional_random_field(kit: Kit) -> Step:
    emissions, transitions = kit.normal(40, 32, 17).requires_grad_(), kit.normal(17, 17)
    tags, transitions = kit.integers(17, 40, 32), transitions.requires_grad_()

    def loss() -> Any:
        forward = emissions[0]
        for emission in emissions[1:]:
            forward = torch.logsumexp(forward[:, :, None] + transitions, 1) + emission
        gold = emissions.gather(2, tags[..., None]).sum() + transitions[tags[:-1], tags[1:]].sum()
        return forward.logsumexp(1).sum() - gold

    return minimizing(loss, [emissions, transitions])


@program(1e-3)
def mixture_of_experts(kit: Kit) -> Step:
    experts = nn.ModuleList(mlp(kit, 96, 192, 96, activation=nn.GELU) for _ in range(8))
    router, norm, tokens = mlp(kit, 96, 8), nn.RMSNorm(96), kit.normal(900, 96)

    def loss() -> Any:
        x = norm(tokens)
        probabilities = router(x).softmax(-1)
        gates, chosen = probabilities.topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            mixed.index_add_(0, rows, expert(x[rows]) * gates[rows, ranks, None])
        return (tokens + mixed).square().mean() + probabilities.mean(0).square().sum()

    return minimizing(loss, nn.ModuleList([experts, router, norm]).parameters())


@program(1e-3)
def topic_model(kit: Kit) -> Step:
    """Variational inference for latent Dirichlet allocation, on a batch of word counts."""
    counts, topics = (kit.integers(40, 250, 3100) == 0).float(), kit.normal(35, 3100).exp()

    def expected(concentrations: Any) -> Any:
        return (concentrations.digamma() - concentrations.sum(1, keepdim=True).digamma()).exp()

    def update() -> Any:
        words, mixtures = expected(topics), torch.ones(250, 35)
        for _ in range(6):
            shares = expected(mixtures)
            ratios = counts / (shares @ words + 1e-30)
            mixtures = 0.1 + shares * (ratios @ words.T)
        return 0.01 + words * (shares.T @ ratios)

    return update
