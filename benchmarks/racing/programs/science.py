"""Simulations, solvers and fits, most of them in float64."""

from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, mlp, program

nn, F = torch.nn, torch.nn.functional


@program()
def n_body(kit: Kit) -> Step:
    start, masses = kit.normal(400, 3).double(), kit.normal(400).double().abs()

    def step() -> Any:
        position, velocity = start, torch.zeros_like(start)
        for _ in range(4):
            offsets = position[None] - position[:, None]
            cubes = (offsets.square().sum(-1) + 0.01) ** -1.5
            velocity = velocity + 1e-3 * (offsets * (cubes * masses)[..., None]).sum(1)
            position = position + 1e-3 * velocity
        return position

    return step


@program()
def heat_equation(kit: Kit) -> Step:
    start = kit.normal(384, 384).double()

    def step() -> Any:
        u = start.clone()
        for _ in range(10):
            neighbours = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            u[1:-1, 1:-1] += 0.2 * (neighbours - 4 * u[1:-1, 1:-1])
        return u

    return step


@program()
def spectral_turbulence(kit: Kit) -> Step:
    n = 192
    kx = torch.fft.fftfreq(n, 1 / n, dtype=torch.float64)[:, None]
    ky = torch.fft.rfftfreq(n, 1 / n, dtype=torch.float64)
    squares, start = kx**2 + ky**2, kit.normal(n, n).double()

    def step() -> Any:
        vorticity = torch.fft.rfft2(start)
        for _ in range(3):
            stream = vorticity / squares.clamp(min=1)
            fields = ky * stream, -kx * stream, kx * vorticity, ky * vorticity
            u, v, dx, dy = (torch.fft.irfft2(1j * field) for field in fields)
            advection = torch.fft.rfft2(u * dx + v * dy)
            vorticity = (vorticity - 1e-3 * advection) * torch.exp(-1e-6 * squares)
        return torch.fft.irfft2(vorticity)

    return step


@program()
def conjugate_gradients(kit: Kit) -> Step:
    factor, b = kit.normal(600, 600).double(), kit.normal(600).double()
    matrix = factor @ factor.T + 200 * torch.eye(600)

    def step() -> Any:
        x, residual, direction = torch.zeros_like(b), b, b
        while (size := residual @ residual) > 1e-12:
            image = matrix @ direction
            length = size / (direction @ image)
            x, residual = x + length * direction, residual - length * image
            direction = residual + (residual @ residual) / size * direction
        return x

    return step


@program(1e-3)
def physics_informed_network(kit: Kit) -> Step:
    net = mlp(kit, 2, 48, 48, 48, 1, activation=nn.Tanh)
    points = kit.normal(1500, 2).requires_grad_()

    def burgers_residual() -> Any:
        u = net(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()

    return minimizing(burgers_residual, net.parameters())


@program()
def quantum_circuit(kit: Kit) -> Step:
    qubits, angles = 14, kit.normal(3, 14).requires_grad_()

    def energy() -> Any:
        state = torch.zeros([2] * qubits, dtype=torch.complex64)
        state[(0,) * qubits] = 1
        for layer in angles:
            for qubit, angle in enumerate(layer):
                cos, sin = torch.cos(angle / 2) + 0j, -1j * torch.sin(angle / 2)
                gate = torch.stack([cos, sin, sin, cos]).view(2, 2)
                state = torch.tensordot(gate, state, ([1], [qubit])).movedim(0, qubit)
            state = state.flatten().roll(1).view([2] * qubits)
        return (state.flatten().abs() ** 2 * torch.linspace(0, 1, 2**qubits)).sum()

    return minimizing(energy, [angles])


@program()
def k_means(kit: Kit) -> Step:
    centres = 4 * kit.normal(24, 16)
    points = centres[kit.integers(24, 20_000)] + kit.normal(20_000, 16)

    def step() -> Any:
        means = centres
        for _ in range(3):
            nearest = torch.cdist(points, means).argmin(1)
            counts = torch.bincount(nearest, minlength=24).clamp(min=1)
            means = torch.zeros_like(means).index_add_(0, nearest, points) / counts[:, None]
        return means

    return step


@program()
def lattice_boltzmann(kit: Kit) -> Step:
    moves = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]
    velocities = torch.tensor(moves, dtype=torch.float32)
    weights = (4 / 9 * 0.25 ** velocities.abs().sum(1))[:, None, None]
    start, wall = weights * (1 + 0.01 * kit.normal(9, 120, 260)), kit.normal(120, 260) > 2

    def step() -> Any:
        f = start
        for _ in range(5):
            density = f.sum(0)
            flow = torch.einsum("ixy,id->dxy", f, velocities) / density
            along = 3 * torch.einsum("id,dxy->ixy", velocities, flow)
            settled = weights * density * (1 + along + along**2 / 2 - 1.5 * (flow**2).sum(0))
            f = torch.where(wall, f.flip(0), f + 1.2 * (settled - f))
            f = torch.stack([part.roll(move, (0, 1)) for part, move in zip(f, moves, strict=True)])
        return f

    return step


@program(1e-3)
def molecular_dynamics(kit: Kit) -> Step:
    side, box = 11, 11 * 1.15
    lattice = torch.cartesian_prod(*[torch.arange(side) * 1.15] * 3)
    start, speeds = lattice + 0.03 * kit.normal(side**3, 3), 0.5 * kit.normal(side**3, 3)

    def nearest_image(gaps: Any) -> Any:
        return gaps - box * torch.round(gaps / box)

    def simulate() -> Any:
        x, v = start, speeds
        distances = nearest_image(x[:, None] - x).norm(dim=-1)
        first, second = (distances < 2.2).triu(1).nonzero(as_tuple=True)
        for _ in range(8):  # Lennard-Jones forces between the listed neighbours.
            gaps = nearest_image(x[first] - x[second])
            inverse = 1 / gaps.square().sum(1, keepdim=True)
            pairs = 24 * inverse**4 * (2 * inverse**3 - 1) * gaps
            forces = torch.zeros_like(x).index_add_(0, first, pairs).index_add_(0, second, -pairs)
            v = v + 0.002 * forces
            x = x + 0.002 * v
        return x

    return simulate
