"""Inference, sampling and filtering."""

from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, mlp, program

nn, F = torch.nn, torch.nn.functional


@program()
def gaussian_process(kit: Kit) -> Step:
    x, y = kit.normal(400, 4).double(), kit.normal(400, 1).double()
    logs = torch.zeros(6, dtype=torch.float64, requires_grad=True)

    def negative_log_likelihood() -> Any:
        scaled = x / logs[:4].exp()
        distances = (scaled[:, None] - scaled).square().sum(-1)
        kernel = logs[4].exp() * torch.exp(-distances / 2) + logs[5].exp() * torch.eye(400)
        factor = torch.linalg.cholesky(kernel)
        return (y * torch.cholesky_solve(y, factor)).sum() / 2 + factor.diagonal().log().sum()

    return minimizing(negative_log_likelihood, [logs])


@program(1e-3)
def hamiltonian_monte_carlo(kit: Kit) -> Step:
    features, labels = kit.normal(500, 20), kit.integers(2, 500).float()
    prior = torch.distributions.Normal(0.0, 1.0)

    def gradient(weights: Any) -> Any:
        weights = weights.detach().requires_grad_()
        likelihood = torch.distributions.Bernoulli(logits=weights @ features.T)
        density = likelihood.log_prob(labels).sum() + prior.log_prob(weights).sum()
        return torch.autograd.grad(density, weights)[0]

    def trajectory() -> Any:
        weights, momentum = torch.zeros(8, 20), torch.randn(8, 20)
        for _ in range(10):
            momentum = momentum + 0.01 * gradient(weights)
            weights = weights + 0.01 * momentum
        return weights

    return trajectory


@program(1e-3)
def variational_autoencoder(kit: Kit) -> Step:
    encoder, decoder = mlp(kit, 784, 400, 40), mlp(kit, 20, 400, 784)
    images, normal = kit.integers(2, 128, 784).float(), torch.distributions.Normal

    def negative_elbo() -> Any:
        mean, spread = encoder(images).chunk(2, 1)
        posterior = normal(mean, F.softplus(spread))
        logits = decoder(posterior.rsample())
        error = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        return error + torch.distributions.kl_divergence(posterior, normal(0.0, 1.0)).sum()

    return minimizing(negative_elbo, [*encoder.parameters(), *decoder.parameters()])


@program(1e-3)
def gaussian_mixture(kit: Kit) -> Step:
    points, start = kit.normal(4000, 6), kit.normal(8, 6)

    def expectation_maximization() -> Any:
        means, covariances = start, torch.eye(6).repeat(8, 1, 1)
        for _ in range(3):
            components = torch.distributions.MultivariateNormal(means, covariances)
            shares = components.log_prob(points[:, None]).softmax(1)
            shares = shares / shares.sum(0)
            means = shares.T @ points
            centred = points[:, None] - means
            covariances = torch.einsum("nk,nki,nkj->kij", shares, centred, centred)
            covariances = (covariances + covariances.mT) / 2
        return means, covariances

    return expectation_maximization


@program()
def kalman_filters(kit: Kit) -> Step:
    motion, sensor = torch.eye(6) + 0.1 * torch.eye(6).roll(3, 1), torch.eye(3, 6)
    readings = kit.normal(20, 500, 3, 1)

    def track() -> Any:
        state, covariance = torch.zeros(500, 6, 1), torch.eye(6).repeat(500, 1, 1)
        for reading in readings:
            state, covariance = motion @ state, motion @ covariance @ motion.T + torch.eye(6)
            innovation = sensor @ covariance @ sensor.T + torch.eye(3)
            gain = torch.linalg.solve(innovation, sensor @ covariance).mT
            state = state + gain @ (reading - sensor @ state)
            covariance = covariance - gain @ sensor @ covariance
        return state

    return track


@program()
def option_pricing(kit: Kit) -> Step:
    volatility = torch.tensor(0.2, requires_grad=True)

    def price_and_vega() -> Any:
        returns = (0.03 - volatility**2 / 2) / 64 + volatility / 8 * torch.randn(10_000, 64)
        price = (100 * returns.cumsum(1).exp().mean(1) - 100).clamp(min=0).mean()
        return price.detach(), *torch.autograd.grad(price, volatility)

    return price_and_vega


@program(1e-3)
def normalizing_flow(kit: Kit) -> Step:
    couplings = nn.ModuleList(mlp(kit, 6, 64, 64, 12, activation=nn.ELU) for _ in range(5))
    data, base = kit.normal(700, 12), torch.distributions.Normal(0.0, 1.0)

    def negative_log_likelihood() -> Any:
        x, log_volume = data, 0
        for coupling in couplings:
            kept, moved = x.chunk(2, 1)
            log_scale, shift = coupling(kept).chunk(2, 1)
            log_scale = log_scale.tanh()
            x = torch.cat([moved * log_scale.exp() + shift, kept], 1)
            log_volume = log_volume + log_scale.sum(1)
        return -(base.log_prob(x).sum(1) + log_volume).mean()

    return minimizing(negative_log_likelihood, couplings.parameters())


@program(1e-3)
def particle_smoothing(kit: Kit) -> Step:
    """Weights the particles of a stochastic volatility model, without resampling them."""
    returns = 0.5 * kit.normal(30)

    def run() -> Any:
        logs, weights, means = torch.randn(12_000), torch.zeros(12_000), []
        for observed in returns:
            logs = 0.95 * logs + 0.2 * torch.randn_like(logs)
            weights = weights + torch.distributions.Normal(0, (logs / 2).exp()).log_prob(observed)
            means.append(weights.softmax(0) @ logs)
        return torch.stack(means), weights.logsumexp(0)

    return run
