"""Libraries for probability and Bayesian inference."""

import torch
from recording import case, descend, loader, main, mlp, normal


@case
def pyro():
    import pyro
    import pyro.distributions as dist
    from pyro import infer

    x, y = normal(20), normal(20) * 2 + 1

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
        noise = pyro.sample("noise", dist.Gamma(2.0, 2.0))
        with pyro.plate("data", 20):
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    @infer.config_enumerate
    def mixture():
        means = pyro.param("means", torch.tensor([-1.0, 1.0]))
        with pyro.plate("data", 20):
            which = pyro.sample("which", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(means[which], 1.0), obs=y)

    guide, adam = infer.autoguide.AutoMultivariateNormal(model), pyro.optim.Adam({"lr": 0.05})
    fit = infer.SVI(model, guide, adam, infer.Trace_ELBO())
    exact = infer.SVI(mixture, lambda: None, adam, infer.TraceEnum_ELBO(max_plate_nesting=1))
    losses = [each.step() for each in (fit, exact) for _ in range(3)]
    predicted = infer.Predictive(model, guide=guide, num_samples=3)()
    kernel = infer.NUTS(model, step_size=0.02, adapt_step_size=False, max_tree_depth=3)
    (chain := infer.MCMC(kernel, 4, 0, disable_progbar=True)).run()
    return losses, predicted["slope"], chain.get_samples()


@case
def gpytorch():
    import gpytorch as gp

    class Exact(gp.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gp.likelihoods.GaussianLikelihood())
            self.mean = gp.means.ConstantMean()
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.MaternKernel()) + gp.kernels.RBFKernel()

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    class Sparse(gp.models.ApproximateGP):
        def __init__(self, points):
            q = gp.variational.CholeskyVariationalDistribution(len(points))
            super().__init__(gp.variational.VariationalStrategy(self, points, q))
            self.mean, self.kernel = gp.means.ZeroMean(), gp.kernels.RBFKernel()

        forward = Exact.forward

    x = normal(30, 2)
    y = x.sum(1).sin()
    exact, sparse = Exact(x, y), Sparse(x[:5].clone())
    evidence = gp.mlls.ExactMarginalLogLikelihood(exact.likelihood, exact)
    elbo = gp.mlls.VariationalELBO(gp.likelihoods.BernoulliLikelihood(), sparse, 30)
    found = [descend(exact.parameters(), lambda: -evidence(exact(x), y))]
    found += [descend(sparse.parameters(), lambda: -elbo(sparse(x), (y > 0).float()))]
    with gp.settings.max_cholesky_size(0):  # This chooses conjugate gradients and Lanczos.
        found += [evidence(exact(x), y)]
    with gp.settings.fast_pred_var():
        posterior = exact.eval()(x[:4] + 0.3)
        return found, posterior.mean, posterior.variance, posterior.rsample()


@case
def botorch():
    from botorch import acquisition, fit_gpytorch_mll, models, optim
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x = torch.rand(12, 2, dtype=torch.float64)
    y = -(x - 0.4).square().sum(1, keepdim=True) + 0.05 * torch.randn(12, 1, dtype=torch.float64)
    model, bounds = models.SingleTaskGP(x, y), torch.tensor([[0.0, 0], [1, 1]]).double()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    improvement = acquisition.LogExpectedImprovement(model, y.max())
    _, best = optim.optimize_acqf(improvement, bounds, q=1, num_restarts=2, raw_samples=16)
    batched = acquisition.qLogNoisyExpectedImprovement(model, x)(torch.rand_like(x).view(4, 3, 2))
    return model.posterior(x).mean.float(), best.float(), batched.float()


@case
def zuko():
    import zuko

    x, context, found = normal(16, 3), normal(16, 2), []
    for flow in zuko.flows.NSF(3, 2, transforms=2), zuko.flows.NAF(3, 2, transforms=1):
        found += [
            descend(flow.parameters(), lambda f=flow: -f(context).log_prob(x).mean(), 2, 0.01)
        ]
        found += [flow(context[0]).sample((2,))]
    return found


@case
def pomegranate():
    from pomegranate import distributions, gmm, hmm

    x = normal(60, 2) + torch.arange(60)[:, None] % 2 * 4
    mixture = gmm.GeneralMixtureModel(
        [distributions.Normal() for _ in "ab"], max_iter=3, random_state=0
    )
    chain = hmm.DenseHMM([distributions.Normal() for _ in "ab"], max_iter=2, random_state=0)
    return mixture.fit(x).log_probability(x), chain.fit(x.view(6, 10, 2)).predict(x[None])


@case
def laplace():
    from laplace import Laplace

    found = []
    for structure in "full", "kron", "diag":
        posterior = Laplace(mlp(4, 8, 3), "classification", "all", structure)
        posterior.fit(loader())
        found += [posterior(normal(2, 4)), posterior.log_marginal_likelihood()]
    return found


@case
def normflows():
    import normflows as nf

    layers = [nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 8), nf.flows.LULinearPermute(2)]
    flow = nf.NormalizingFlow(nf.distributions.DiagGaussian(2), [*layers, nf.flows.ActNorm(2)])
    return descend(flow.parameters(), lambda: flow.forward_kld(normal(16, 2))), flow.sample(3)


@case
def sbi():
    from sbi import inference, utils

    prior = utils.BoxUniform(-torch.ones(2), torch.ones(2))
    theta = prior.sample((100,))
    trainer = inference.NPE(prior, show_progress_bars=False)
    trainer.append_simulations(theta, theta + 0.1 * torch.randn(100, 2)).train(max_num_epochs=1)
    return trainer.build_posterior().sample((4,), x=torch.zeros(2), show_progress_bars=False)


if __name__ == "__main__":
    main()
