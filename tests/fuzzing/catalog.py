"""The ops that random programs are made of, found in the op registry, and arguments for them.

A new in-place op or view joins the programs by being registered. If it has a parameter that
`Arguments` cannot fill, the test of coverage fails until a rule for that name is added here.
"""

import functools
import inspect
import math
import warnings
from typing import NamedTuple

import numpy as np

import refflow
from refflow.core.dispatch import reference
from refflow.core.dispatch.op import OPS
from refflow.core.trees import tree_map
from refflow.oracle.case import Input, Named
from refflow.oracle.cases import GENERATORS, public_ops
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.backend import BackendTarget

# These take no floats or refuse autograd, so no gradient can pass through them.
WITHOUT_AUTOGRAD = {
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "gcd", "lcm"),
    *("bitwise_left_shift", "bitwise_right_shift", "embedding_renorm_"),
    *("Tensor.apply_", "Tensor.map_", "Tensor.map2_", "Tensor.share_memory_"),
    *("Tensor.resize_", "resize_as_", "Tensor.set_"),
}
# Autograd does not take these for views, so PyTorch leaves gradients after a write undefined.
UNSAFE_VIEWS = {"slice_inverse", "Tensor.resize", "Tensor.resize_as"}
UNSAFE_VIEWS |= {"unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes"}


class Operation(NamedTuple):
    op: str  # its key in the registry
    form: str  # the spelling that is called, such as "Tensor.add_"

    @property
    def parameters(self):
        return list(OPS[self.op].signature.parameters.values())[1:]

    def source(self, target, arguments):
        space, _, name = self.form.rpartition(".")
        if space != "Tensor":
            return f"lib.{self.form}({', '.join([target, *arguments])})"
        if OPS[self.op].is_attribute:
            return f"{target}.{name}"
        return f"{target}.{name}({', '.join(arguments)})"


@functools.cache
def writes():
    """One in-place spelling of each op that has any."""
    found = []
    for op, entry in OPS.items():
        forms = [form for form in entry.forms if form.endswith("_") and not form.endswith("__")]
        if "inplace" in inspect.signature(entry.body).parameters:
            forms = [op]
        if forms and op not in WITHOUT_AUTOGRAD:
            found.append(Operation(op, max(forms, key=lambda form: form.startswith("Tensor."))))
    return found


@functools.cache
def views():
    """The ops that return a new tensor on their input's storage, in one of their first cases."""
    ops = [op for op in public_ops() if op not in UNSAFE_VIEWS and not op.endswith("_")]
    return [Operation(op, op) for op in ops if _returns_a_view(op)]


def _returns_a_view(op):
    target = BackendTarget(reference.backend)
    cases = GENERATORS[OPS[op]][0](Draw(np.random.default_rng(0)), op)
    for case, _ in zip(cases, range(40), strict=False):
        if not case.inputs or case.rule not in ("plain", "dtype", "gradient", ""):
            continue
        made = []

        def convert(argument, made=made):
            if isinstance(argument, Input):
                made.append(target.make(argument))
                return made[-1]
            return target.find(argument.name) if isinstance(argument, Named) else argument

        path, args, kwargs = target.spell(case.but(op=op, form=op))
        try:
            with warnings.catch_warnings(action="ignore"):
                result = target._call(path, *tree_map(convert, (args, dict(kwargs))))
        except Exception:
            continue
        result = result[0] if isinstance(result, tuple | list) and result else result
        is_new = isinstance(result, refflow.Tensor) and result is not made[0]
        if is_new and result._storage is made[0]._storage:
            return True
        if not made[0].is_complex() and op not in _ONLY_FOR_COMPLEX:
            return False
    return False


_ONLY_FOR_COMPLEX = {"real", "imag", "conj", "view_as_real"}


class Arguments:
    """Makes source text for an op's arguments, by the names of its parameters."""

    def __init__(self, random, target, tensor):
        self.random, self.shape, self.target = random, tuple(target.shape), target
        self.tensor = tensor  # from a shape, the text of a differentiable tensor of that shape
        self.ndim = len(self.shape)
        self.axis = random.randrange(max(self.ndim, 1))
        self.length = self.shape[self.axis] if self.ndim else 1
        self.count = random.randint(1, max(self.length, 1))

    def of(self, operation):
        special = getattr(self, "op_" + operation.op.rpartition(".")[2], None)
        if special:
            return [str(each) for each in special()]
        found, by_keyword = [], False
        for parameter in operation.parameters:
            rule = getattr(self, "_" + parameter.name, None)
            is_optional = parameter.default is not parameter.empty
            is_wanted = parameter.name in ("inplace", "training", "min", "dim")
            if is_optional and not is_wanted and (not rule or self.random.random() < 0.5):
                by_keyword = True
                continue
            text = rule() if rule else self.by_annotation(parameter.annotation)
            by_keyword |= parameter.kind is parameter.KEYWORD_ONLY
            found.append(f"{parameter.name}={text}" if by_keyword else str(text))
        return found

    def by_annotation(self, annotation):
        takes_tensor, takes_number = "Tensor" in annotation, annotation != "Tensor"
        if takes_tensor and (not takes_number or self.random.random() < 0.7):
            shape = [1 if self.random.random() < 0.15 else size for size in self.shape]
            return self.tensor(tuple(shape[self.random.random() < 0.15 :]))
        return self.number()

    def number(self):
        return self.random.choice([0.37, 0.61, 1.7, 2.0, -0.83])

    def flag(self):
        return self.random.random() < 0.5

    def any_dim(self):
        return self.random.randrange(-self.ndim, self.ndim) if self.ndim else 0

    def positions(self, size, count):
        """Different ones, because PyTorch leaves the result of writing twice undefined."""
        return self.random.sample(range(size), min(count, size))

    def with_length(self, length):
        return tuple(length if dim == self.axis else n for dim, n in enumerate(self.shape))

    _alpha = _beta = _negative_slope = _maxnorm = number
    _accumulate = _include_self = flag
    _dim0 = _dim1 = _dim2 = _axis0 = _axis1 = any_dim

    def _dim(self):
        return self.axis

    def _inplace(self):
        return True

    _train = _training = _inplace

    def _p(self):
        return 0.4

    def _n(self):
        return self.random.randint(0, 2)

    _decimals = _n

    def _diagonal(self):
        return self.random.randint(-1, 1)

    _offset = _diagonal

    def _chunks(self):
        return self.count

    _split_size = _split_size_or_sections = _chunks

    def _split_sizes(self):
        return [self.count, self.length - self.count]

    def _indices_or_sections(self):
        return [1]

    def _rounding_mode(self):
        return repr(self.random.choice(["floor", "trunc"]))

    def _reduce(self):
        return repr(self.random.choice(["prod", "mean", "amax", "amin"]))

    def _min(self):
        return self.by_annotation("Tensor | Number")

    def _mask(self):
        values = [self.flag() for _ in range(math.prod(self.shape))]
        return f"lib.tensor({values}, dtype=lib.bool).view({self.shape})"

    def _index(self):
        return f"lib.tensor({self.positions(self.length, self.count)})"

    def _source(self):
        return self.tensor(self.with_length(self.count))

    def _size(self):
        sizes = [math.prod(self.shape)]
        for factor in (2, 3):
            if sizes[-1] % factor == 0 and self.flag():
                sizes[-1:] = [factor, sizes[-1] // factor]
        return tuple(sizes)

    _shape = _size

    def _dims(self):
        return self.positions(self.ndim, self.ndim)

    def scalar(self):
        return self.tensor(()) if self.flag() else self.number()

    def op_fill_(self):
        return [self.scalar()]

    def op_masked_fill(self):
        return self._mask(), self.scalar()

    def op_masked_scatter(self):
        return self._mask(), self.tensor(self.shape)

    def op_index_fill(self):
        return self.axis, self._index(), self.scalar()

    def op_scatter_add(self):
        along = [self.count if dim == self.axis else 1 for dim in range(self.ndim)]
        shape = self.with_length(self.count)
        return self.axis, f"{self._index()}.view({along}).expand({shape})", self.tensor(shape)

    def op_scatter(self):
        *place, source = self.op_scatter_add()
        return *place, source if self.flag() else self.number()

    def op_scatter_reduce(self):
        return *self.op_scatter_add(), self._reduce(), f"include_self={self.flag()}"

    def op_put(self):
        positions = self.positions(math.prod(self.shape), 3)
        return f"lib.tensor({positions})", self.tensor((len(positions),)), self.flag()

    def op_index_put(self):
        rows = self.positions(self.shape[0], 2)
        return f"(lib.tensor({rows}),)", self.tensor((len(rows), *self.shape[1:])), self.flag()

    def op_renorm(self):
        return 2, self.axis, 0.9

    def op_log_normal_(self):
        return 0, 0.5

    def op_meshgrid(self):
        return "lib.ones(1, dtype=lib.float64)", "indexing='ij'"

    def op_broadcast_tensors(self):
        return [f"lib.ones({(1, *self.shape)})"]

    def op_mvlgamma(self):
        return [2]

    def op_random_(self):
        return [5]

    def op_addmm(self):
        *batch, rows, columns = self.shape
        return self.tensor((*batch, rows, 2)), self.tensor((*batch, 2, columns)), "beta=0.5"

    op_baddbmm = op_addmm

    def op_addbmm(self):
        rows, columns = self.shape
        return self.tensor((2, rows, 2)), self.tensor((2, 2, columns))

    def op_addmv(self):
        return self.tensor((self.shape[0], 2)), self.tensor((2,))

    def op_addr(self):
        return self.tensor(self.shape[:1]), self.tensor(self.shape[-1:])

    def op_select(self):
        return self.axis, self.count - 1

    def op_narrow(self):
        return self.axis, self.random.randint(0, self.length - self.count), self.count

    def op_unfold(self):
        return self.axis, self.count, self.random.randint(self.count, self.count + 1)

    def op_unflatten(self):
        return self.axis, self.random.choice([(1, -1), (-1, 1), (2, -1)])

    def op_flatten(self):
        return [self.axis]

    def op_movedim(self):
        return self.any_dim(), self.any_dim()

    def op_view_as(self):
        return [f"lib.empty({self._size()})"]

    op_reshape_as = op_view_as

    def op_expand(self):
        return [(self.random.randint(1, 2), *self.shape)]

    op_broadcast_to = op_expand

    def op_expand_as(self):
        return [f"lib.empty({self.op_expand()[0]})"]

    def op_as_strided(self):
        order = self._dims()
        sizes = self.with_length(self.count)
        return [sizes[dim] for dim in order], [self.target.stride(dim) for dim in order]

    def op___getitem__(self):
        parts = [slice(None), slice(1, None), slice(None, None, 2), 0, -1, None]
        return [tuple(self.random.choice(parts) for _ in range(self.axis + 1))]
