"""Libraries for differential equations, physics, geometry and graphs."""

import numpy as np
import torch
from recording import case, descend, gradients, main, mlp, normal, with_gradients
from torch import nn


@case
def torchdiffeq():
    from torchdiffeq import odeint, odeint_adjoint

    class Field(nn.Sequential):
        def forward(self, t, y):
            return super().forward(y) * t.cos()

    field, start, times = Field(mlp(2, 8, 2)), normal(3, 2), torch.linspace(0, 1, 4)
    paths = [odeint(field, start, times, method=each) for each in ("dopri5", "rk4")]
    return with_gradients(field, *paths, odeint_adjoint(field, start, times, rtol=1e-5, atol=1e-6))


@case
def torchsde():
    import torchsde

    class Equation(nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self):
            super().__init__()
            self.drift = mlp(2, 8, 2)

        def f(self, t, y):
            return self.drift(y)

        def g(self, t, y):
            return 0.3 * y.cos()

    sde, start, times = Equation(), normal(3, 2), torch.linspace(0, 1, 3)
    solvers = torchsde.sdeint, torchsde.sdeint_adjoint
    return with_gradients(sde, *(solve(sde, start, times, dt=0.1) for solve in solvers))


@case
def deepxde():
    import deepxde as dde

    line = dde.geometry.Interval(0, 1)
    ends = dde.icbc.DirichletBC(line, lambda x: 0, lambda x, on_boundary: on_boundary)
    problem = dde.data.PDE(line, lambda x, y: dde.grad.hessian(y, x) - 2, ends, 8, 2)
    model = dde.Model(problem, dde.nn.FNN([1, 8, 1], "tanh", "Glorot uniform"))
    model.compile("adam", lr=0.01)
    model.train(iterations=5)
    return model.predict(np.array([[0.2], [0.7]]))


@case
def neuraloperator():
    from neuralop import H1Loss
    from neuralop.models import FNO

    model, x = FNO((4, 4), 1, 1, 8, n_layers=2), normal(2, 1, 8, 8)
    return descend(model.parameters(), lambda: H1Loss(2)(model(x), x.roll(1, 2)), lr=0.01)


@case
def e3nn():
    from e3nn import nn as layers, o3

    harmonics = o3.spherical_harmonics([0, 1, 2], normal(5, 3), True)
    product = o3.FullyConnectedTensorProduct("0e + 1o + 2e", "2x0e + 1o", "4x0e + 2x1o")
    after = nn.Sequential(
        o3.Linear("4x0e + 2x1o", "4x0e + 2x1o"),
        layers.Gate("2x0e", [torch.tanh], "2x0e", [torch.sigmoid], "2x1o"),
    )
    result = after(product(harmonics, normal(5, 5)))
    return with_gradients(product, result), o3.Irrep("2e").D_from_matrix(o3.rand_matrix())


@case
def torchani():
    import torchani

    computer = torchani.AEVComputer.like_1x()
    places = normal(1, 5, 3).requires_grad_()
    features = computer(torch.tensor([[1, 0, 0, 2, 3]]), places)
    return features, torch.autograd.grad(features.square().sum(), places)


@case
def pennylane():
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, range(2))
        qml.StronglyEntanglingLayers(weights, range(2))
        return [qml.expval(qml.PauliZ(wire)) for wire in range(2)]

    layer = qml.qnn.TorchLayer(circuit, {"weights": (2, 2, 3)})
    return with_gradients(layer, layer(normal(3, 2)))


@case
def torchquad():
    import torchquad

    domain = torch.tensor([[0.0, 1], [-1, 2]])
    problem = (lambda x: x.sum(1).exp()), 2, 2025, domain
    sampled = [
        rule().integrate(*problem, seed=0) for rule in (torchquad.MonteCarlo, torchquad.VEGAS)
    ]
    return torchquad.Simpson().integrate(*problem), sampled


@case
def geoopt():
    import geoopt

    found = []
    for manifold in geoopt.Stiefel(), geoopt.Sphere(), geoopt.PoincareBall(), geoopt.Lorentz():
        point = geoopt.ManifoldParameter(manifold.projx(normal(4, 3) / 4), manifold=manifold)
        optimizer = geoopt.optim.RiemannianAdam([point], 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (point - 0.2).square().sum().backward()
            optimizer.step()
        found.append(point)
    return found


@case
def pot():
    import ot

    x, y, even = normal(6, 2).requires_grad_(), normal(8, 2)[2:] + 1, torch.ones(6) / 6
    cost = ot.dist(x, y)
    found = [ot.emd2(even, even, cost), ot.sinkhorn2(even, even, cost, 1.0)]
    found += [ot.sliced_wasserstein_distance(x, y, seed=0)]
    sum(found).backward()
    return found, x.grad


@case
def tensorly():
    import tensorly as tl
    from tensorly import decomposition as d

    tl.set_backend("pytorch")
    x = normal(4, 5, 6)
    return [
        tl.cp_to_tensor(d.parafac(x, 2, n_iter_max=3)),
        tl.tucker_to_tensor(d.tucker(x, [2, 2, 2], n_iter_max=3)),
        tl.tt_to_tensor(d.tensor_train(x, [1, 3, 3, 1])),
    ]


@case
def snntorch():
    import snntorch as snn
    from snntorch import spikegen, surrogate, utils

    neuron = snn.Leaky(0.9, 0.3, surrogate.fast_sigmoid(), init_hidden=True, learn_beta=True)
    model = nn.Sequential(nn.Linear(6, 8), neuron, nn.Linear(8, 3))
    utils.reset(model)
    return with_gradients(
        model, torch.stack([model(x) for x in spikegen.rate(torch.rand(4, 6), 5)])
    )


@case
def norse():
    import norse.torch as snn

    model = snn.SequentialState(nn.Linear(6, 8), snn.LIF(), nn.Linear(8, 3), snn.LI())
    return with_gradients(model, model(5 * torch.rand(10, 2, 6))[0])


@case
def ncps():
    from ncps import torch as layers, wirings

    model = nn.ModuleList([layers.LTC(3, wirings.AutoNCP(8, 2)), layers.CfC(3, 8)])
    return with_gradients(model, *(each(normal(2, 4, 3))[0] for each in model))


@case
def torch_geometric():
    from torch_geometric import data, datasets, loader, nn as layers, utils

    club, found = datasets.KarateClub()[0], []
    sparse = utils.to_torch_csr_tensor(club.edge_index)
    for conv, edges in (
        (layers.GCNConv(34, 4), sparse),
        (layers.GATv2Conv(34, 4), club.edge_index),
        (layers.SAGEConv(34, 4, "max"), club.edge_index),
    ):
        found += [
            descend(
                conv.parameters(),
                lambda c=conv, e=edges: nn.functional.cross_entropy(c(club.x, e), club.y),
            )
        ]
    graphs = [data.Data(normal(n, 3), torch.randint(n, (2, 2 * n))) for n in (4, 5, 6)]
    batch, model = next(iter(loader.DataLoader(graphs, 3))), layers.GIN(3, 8, 2)
    layers.global_mean_pool(model(batch.x, batch.edge_index), batch.batch).sum().backward()
    return found, gradients(model)


@case
def pykeen():
    from pykeen import datasets, models, training

    triples, found = datasets.Nations().training, []
    for kind in models.TransE, models.RotatE:
        model = kind(triples_factory=triples, embedding_dim=4, random_seed=0)
        loop = training.SLCWATrainingLoop(
            model=model, triples_factory=triples, optimizer="sgd", optimizer_kwargs={"lr": 0.1}
        )
        found += loop.train(triples_factory=triples, num_epochs=1, batch_size=512, use_tqdm=False)
        found += [model.predict_t(triples.mapped_triples[:2, :2])]
    return found


if __name__ == "__main__":
    main()
