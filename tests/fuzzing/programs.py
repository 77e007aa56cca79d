"""Random programs of views, in-place writes and hooks, as lines of Python.

A program is grown one line at a time on PyTorch, which says whether a line is valid and whether
its values stay moderate. The same text then runs on either library under the name `lib`.
"""

import math
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from fuzzing.catalog import Arguments, Operation, views, writes

SHAPES = [(3, 4), (2, 3, 2), (6,), (3, 3), (2, 2, 3, 2), (2, 2, 2, 2, 2)]
INDEXING = Operation("Tensor.__getitem__", "Tensor.__getitem__")
LARGEST = 50  # Larger values would make finite differences unreliable.
ATTEMPTS = 12


@dataclass
class Program:
    """It reads the leaves `a` and `b`. Its loss is a function of the tensors named in `outputs`."""

    seed: int
    leaves: list
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    used: set = field(default_factory=set)  # the operations in it

    def __str__(self):
        shapes = [leaf.shape for leaf in self.leaves]
        header = f"# seed {self.seed}; a and b have the shapes {shapes}"
        return "\n".join([header, *self.lines, f"# the loss reads {', '.join(self.outputs)}"])

    def run(self, lib, leaves, hook):
        """Returns the program's variables."""
        scope = {"lib": lib, "a": leaves[0], "b": leaves[1], "hook": hook, "shaped": shaped}
        lib.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            exec("\n".join(self.lines), scope)
        return scope


def shaped(x, shape):
    """A new tensor of any shape, made of the elements of `x`."""
    count = math.prod(shape)
    return x.reshape(-1).repeat(-(-count // x.numel()))[:count].view(shape) * 0.75


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seed = seed
        self.restart()

    def restart(self):
        values = np.random.default_rng(self.random.getrandbits(32))
        shapes = self.random.choice(SHAPES), (5,)
        self.program = Program(self.seed, [values.uniform(-1.5, 1.5, shape) for shape in shapes])
        self.names = []
        start = self.random.choice(["a * 1", "a * 1", "a.transpose(0, -1) * 1", "a.sin()"])
        self.define(start)
        if self.random.random() < 0.3:
            self.define("lib.ones_like(a) / 3")  # a buffer that only a write brings into the graph

    def attempt(self, *lines):
        """Appends the lines if PyTorch runs them to finite values."""
        self.program.lines += lines
        leaves = [torch.tensor(leaf, requires_grad=True) for leaf in self.program.leaves]
        try:
            scope = self.program.run(torch, leaves, lambda name: lambda grad: None)
            tensors = [x for name, x in scope.items() if name.startswith("t")]
            if all(x.numel() and (x * 1).abs().max() < LARGEST for x in tensors):
                self.scope = scope
                return True
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
            pass
        del self.program.lines[-len(lines) :]
        return False

    def define(self, expression, *before):
        name = f"t{len(self.names)}"
        if self.attempt(*before, f"{name} = {expression}"):
            self.names.append(name)
            return True
        return False

    def pick(self):
        return self.names[-1] if self.random.random() < 0.6 else self.random.choice(self.names)

    def operand(self, shape):
        real = [name for name in self.names if not self.scope[name].is_complex()]
        text = f"shaped({self.random.choice(['a', 'b', 'b', *real])}, {shape})"
        return self.random.choice([text, text, f"({text}.sin() + 1.25)"])

    def call(self, operation, name):
        try:
            arguments = Arguments(self.random, self.scope[name], self.operand).of(operation)
        except (IndexError, ValueError):  # the op needs a tensor of another rank
            return "None.unsuitable"
        return operation.source(name, arguments)

    def view(self, operation):
        for _ in range(ATTEMPTS):
            name = self.pick()
            text = self.call(operation, name)
            if self.define(text) or self.define(f"{text}[{self.random.choice([0, -1])}]"):
                self.program.used.add(operation)
                return True
            if operation.op in ("real", "imag", "conj", "view_as_real"):
                self.define(f"lib.view_as_complex({name})")
        return False

    def write(self, operation):
        for attempt in range(ATTEMPTS):
            name = self.pick()
            if 0 in self.scope[name].stride():  # PyTorch leaves such a write undefined
                continue
            # Later attempts first move the values into (0, 1) or (1, 2), which most domains hold.
            offset = self.random.choice([0.5, 1.5])
            moves = [f"{name}.sin_().mul_(0.4).add_({offset})"] if attempt > 1 else []
            if self.attempt(*moves, self.call(operation, name)):
                self.program.used.add(operation)
                return True
        return False

    def other(self):
        name, operand = self.pick(), self.operand
        shape = tuple(self.scope[name].shape)
        kind = self.random.randrange(6)
        if kind == 0:
            # PyTorch crashes on a hook for an outdated view, unless its grad_fn is read first.
            self.attempt(f"{name}.grad_fn", f"{name}.register_hook(hook({name!r}))")
        elif kind == 1:
            self.attempt(f"{name}.grad_fn", f"{name}.retain_grad()")
        elif kind == 2:
            self.define(f"{name} + {operand(shape)}")
        elif kind == 3:
            self.define(f"{name}.clone() * {operand(shape)}")
        elif shape and 0 not in self.scope[name].stride():
            key = self.random.choice(["0", "[0]", "..., -1", f"{name}.real > 0.3"])
            self.attempt(f"{name}[{key}] = {operand(())}")

    def grow(self, view, write):
        """Makes a program around one write through one view, with random steps on both sides."""
        self.random_steps(self.random.randint(0, 2))
        if not (self.view(view) and self.write(write)):
            return False
        self.random_steps(self.random.randint(0, 3))
        count = min(self.random.choice([1, 1, 2]), len(self.names))
        self.program.outputs = self.random.sample(self.names, count)
        return True

    def random_steps(self, count):
        for _ in range(count):
            kind = self.random.random()
            if kind < 0.3:
                self.view(self.random.choice([*views(), *[INDEXING] * 8]))
            elif kind < 0.55:
                self.write(self.random.choice(writes()))
            else:
                self.other()


def generate(seed):
    """The program of a seed. Consecutive seeds walk through every write and every view."""
    generator = Generator(seed)
    all_views = [*views(), INDEXING]
    write = writes()[seed % len(writes())]
    view = all_views[(seed + seed // len(writes())) % len(all_views)]
    for attempt in range(100):
        # PyTorch allows no write to some views, such as those of `split`, so another follows.
        if attempt == 4:
            view = INDEXING
        if generator.grow(view, write):
            return generator.program
        generator.restart()
    raise AssertionError(f"no valid program calls {write.form}: it needs a rule for its arguments")
