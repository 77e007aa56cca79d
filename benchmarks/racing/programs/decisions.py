"""Reinforcement learning and recommendation."""

import math
from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, mlp, program

nn, F = torch.nn, torch.nn.functional


@program(1e-3)
def policy_rollout(kit: Kit) -> Step:
    policy, dynamics = mlp(kit, 8, 64, 64, 4, activation=nn.Tanh), kit.normal(4, 8)

    @torch.no_grad()
    def rollout() -> Any:
        states, rewards = torch.zeros(16, 8), []
        for _ in range(50):
            actions = torch.distributions.Categorical(logits=policy(states)).sample()
            states = 0.9 * states + 0.1 * dynamics[actions]
            states = torch.where(states.abs().amax(1, keepdim=True) > 1, 0.0, states)
            rewards.append(-states.norm(dim=1))
        return torch.stack(rewards)

    return rollout


@program(1e-3)
def proximal_policy_update(kit: Kit) -> Step:
    actor, critic = (mlp(kit, 17, 64, 64, n, activation=nn.Tanh) for n in (6, 1))
    states, actions, returns = kit.normal(2048, 17), kit.normal(2048, 6), kit.normal(2048)

    def loss() -> Any:
        batch = torch.randperm(2048)[:256]
        policy = torch.distributions.Normal(actor(states[batch]), 1.0)
        values = critic(states[batch]).squeeze(1)
        ratio = (policy.log_prob(actions[batch]).sum(1) + 9).exp()
        advantage = returns[batch] - values.detach()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return F.mse_loss(values, returns[batch]) - gain - 0.01 * policy.entropy().mean()

    return minimizing(loss, [*actor.parameters(), *critic.parameters()])


@program(1e-3)
def deep_q_learning(kit: Kit) -> Step:
    eyes = nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Flatten()
    net = kit.load(nn.Sequential(*eyes, nn.Linear(64 * 81, 256), nn.ReLU(), nn.Linear(256, 6)))
    frames, actions = kit.integers(256, 200, 4, 84, 84).to(torch.uint8), kit.integers(6, 200, 1)

    def loss() -> Any:
        batch = torch.randint(199, (32,))
        with torch.no_grad():
            target = 1 + 0.99 * net(frames[batch + 1] / 255).max(1).values
        return F.huber_loss(net(frames[batch] / 255).gather(1, actions[batch])[:, 0], target)

    return minimizing(loss, net.parameters(), lr=1e-6)


@program(1e-3)
def click_prediction(kit: Kit) -> Step:
    tables = kit.load(nn.ModuleList(nn.EmbeddingBag(5000, 16, mode="sum") for _ in range(8)))
    bottom, top = mlp(kit, 13, 64, 16), mlp(kit, 52, 128, 1)
    dense, items, clicks = kit.normal(512, 13), kit.integers(5000, 8, 512, 5), kit.integers(2, 512)
    rows, columns = torch.tril_indices(9, 9, -1)

    def loss() -> Any:
        base = bottom(dense)
        vectors = torch.stack([base, *(t(x) for t, x in zip(tables, items, strict=True))], 1)
        pairs = torch.bmm(vectors, vectors.mT)[:, rows, columns]
        return F.binary_cross_entropy(
            top(torch.cat([base, pairs], 1)).sigmoid()[:, 0], 1.0 * clicks
        )

    return minimizing(loss, nn.ModuleList([tables, bottom, top]).parameters())


@program()
def nearest_items(kit: Kit) -> Step:
    users, items = kit.normal(200, 48), kit.normal(12_000, 48)
    seen = kit.integers(12_000, 200, 30)

    def recommend() -> Any:
        scores = F.normalize(users) @ F.normalize(items).T
        return scores.scatter_(1, seen, -math.inf).topk(20).values

    return recommend


@program(1e-3)
def alternating_least_squares(kit: Kit) -> Step:
    ratings = kit.normal(900, 700)
    is_known = (kit.integers(10, 900, 700) == 0).float()
    start, ridge = 0.3 * kit.normal(700, 20), torch.eye(20)

    def fit(others: Any, known: Any, values: Any) -> Any:
        grams = (known @ (others[:, :, None] * others[:, None]).flatten(1)).view(-1, 20, 20)
        return torch.linalg.solve(grams + ridge, (known * values) @ others)

    def sweep() -> Any:
        users = fit(start, is_known, ratings)
        items = fit(users, is_known.T, ratings.T)
        return (users @ items.T).masked_fill(is_known.bool(), -1e9).topk(10).values

    return sweep
