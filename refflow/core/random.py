"""The random number generator, which produces the same stream as PyTorch's does on the CPU."""

from __future__ import annotations

import math
import operator
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from refflow.core.dispatch.queues import note_side_effect
from refflow.core.tensor import devices
from refflow.core.tensor.storage import Array

if TYPE_CHECKING:
    from refflow.core.tensor.metadata import TensorMeta
    from refflow.core.tensor.tensor import Tensor

_WORDS = 624
_FIRST_SEED = 67280421310721
# PyTorch's state format holds the seed, the number of unused words plus 1, a flag that says whether
# the generator is seeded, the position of the next word, and the 624 words of the Mersenne Twister.
# A spare normal sample and a flag for its presence follow, between unused fields.
_STATE = struct.Struct(f"<QiiQ{_WORDS}Q8xd8xi12x")


class Generator:
    """A Mersenne Twister (MT19937). With the same seed it draws the same numbers as PyTorch's."""

    def __init__(self, device: devices.Device = "cpu") -> None:
        self.device = devices.supported(device)
        self._seed = _FIRST_SEED
        self.spare_normal: float | None = None  # Box-Muller produces two samples at a time.

    @property
    def _engine(self) -> np.random.RandomState:
        """The engine is created on first use, because `numpy.random` is slow to import."""
        if (engine := vars(self).get("_engine")) is None:
            with _starting:
                _started.add(self)
                made = np.random.RandomState(self._seed & 0xFFFFFFFF)
                engine = vars(self).setdefault("_engine", made)
        return engine  # type: ignore[no-any-return]

    def manual_seed(self, seed: int) -> Self:
        note_side_effect("seeds a random generator")
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed(): seed {seed} does not fit 64 bits")
        self._seed, self.spare_normal = seed % 2**64, None
        vars(self).pop("_engine", None)
        return self

    def seed(self) -> int:
        """Seeds from the operating system's entropy, and returns the seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8)))._seed

    def initial_seed(self) -> int:
        return self._seed

    def words(self, count: int, bits: int = 32) -> Array:
        """Draws `count` unsigned integers. A 64-bit one takes two words, the high one first."""
        note_side_effect("draws random numbers outside a primitive")
        drawn = self._engine.randint(0, 2**32, count * bits // 32, np.uint32)
        return drawn if bits == 32 else drawn[::2].astype(np.uint64) << 32 | drawn[1::2]

    def uniform(self, count: int, double: bool) -> Array:
        """Draws floats in [0, 1) from the low 24 bits of one word, or the low 53 bits of two."""
        scale = 2**53 if double else 2**24
        return (self.words(count, 64 if double else 32) & scale - 1) / scale

    def next_uniform(self) -> float:
        """Draws one float64 as `uniform` does, for a sampler that rejects some of its draws."""
        word = self._engine._bit_generator.random_raw
        return float((word() << 32 | word()) & 2**53 - 1) / 2**53

    def next_normal(self) -> float:
        """Draws one standard normal by the Box-Muller transform, or takes the spare one."""
        if (spare := self.spare_normal) is not None:
            self.spare_normal = None
            return spare
        angle = 2 * math.pi * self.next_uniform()
        radius = math.sqrt(-2 * math.log1p(-self.next_uniform()))
        self.spare_normal = radius * math.sin(angle)
        return radius * math.cos(angle)

    def get_state(self) -> Tensor:
        """Returns the state as 5,056 bytes, which PyTorch's `set_state` accepts too."""
        from refflow.core.tensor.tensor import from_array

        note_side_effect("saves the state of a random generator")
        state: Any = self._engine.get_state()
        words, position, spare = state[1], state[2], self.spare_normal
        fields = self._seed, _WORDS + 1 - position, 1, position, *words
        packed = _STATE.pack(*fields, spare or 0.0, spare is not None)
        return from_array(np.frombuffer(packed, np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        if getattr(getattr(new_state, "dtype", None), "name", None) != "uint8":
            raise TypeError("set_state(): new_state must be a uint8 tensor")
        note_side_effect("sets the state of a random generator")
        packed = new_state.numpy().tobytes()
        if len(packed) != _STATE.size:
            raise RuntimeError(f"set_state(): expected {_STATE.size} bytes, not {len(packed)}")
        seed, left, seeded, _, *words, spare, has_spare = _STATE.unpack(packed)
        if not (seeded and 0 < left <= _WORDS):
            raise RuntimeError("set_state(): new_state is not the state of a generator")
        key = np.array(words, np.uint64).astype(np.uint32)
        self._engine.set_state(("MT19937", key, _WORDS + 1 - left, 0, 0.0))
        self._seed, self.spare_normal = seed, spare if has_spare else None
        return self

    def __setstate__(self, state: dict[str, Any] | tuple[int, int | None, Tensor]) -> None:
        """Restores our own attributes, or the seed, offset and state that PyTorch pickles."""
        if isinstance(state, dict):
            vars(self).update(state)
        elif len(state[2]) == _STATE.size:
            self.set_state(state[2].cpu())
        else:  # PyTorch's GPU generator uses another algorithm, so only its seed is kept.
            self.manual_seed(state[0])


_started: weakref.WeakSet[Generator] = weakref.WeakSet()
_starting = threading.Lock()
_held: list[Any] = []


def _hold_engines() -> None:
    """Waits for other threads' draws, so that a forked child never inherits a locked engine."""
    _starting.acquire()
    _held.append(_starting)
    engines = [vars(generator).get("_engine") for generator in list(_started)]
    for engine in filter(None, engines):
        engine._bit_generator.lock.acquire()
        _held.append(engine._bit_generator.lock)


def _release_engines() -> None:
    while _held:
        _held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_engines, after_in_parent=_release_engines, after_in_child=_release_engines
    )

default_generator = Generator()
# Draws on a GPU do not advance the CPU's stream. Each GPU's generator is created when it is first
# needed, with the seed of `_for_new_gpus`, which itself never draws.
_for_new_gpus = Generator("cuda").manual_seed(default_generator.seed())
_for_gpus: dict[int, Generator] = {}


def cuda_generator(index: int) -> Generator:
    if index not in _for_gpus:
        made = Generator(devices.device("cuda", index)).manual_seed(_for_new_gpus.initial_seed())
        _for_gpus.setdefault(index, made)
    return _for_gpus[index]


def seed_gpus(seed: int) -> None:
    for generator in (_for_new_gpus, *_for_gpus.values()):
        generator.manual_seed(int(seed))


def generator_for(meta: TensorMeta, given: Generator | None) -> Generator:
    """Returns `given`, or else the default generator of the device in `meta`."""
    index = meta.device.index
    return given or (default_generator if index is None else cuda_generator(index))


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator of every device, and returns the CPU's."""
    seed_gpus(seed)
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Seeds every device from the operating system's entropy, and returns the seed."""
    return manual_seed(default_generator.seed()).initial_seed()


@contextmanager
def fork_rng(
    devices: Any = None, enabled: bool = True, device_type: str | None = None
) -> Iterator[None]:
    """Restores the state of the default generators when the block ends.

    This covers the CPU and the GPUs in `devices`, which are all of them by default.
    """
    states = snapshot() if enabled else []
    if enabled and (devices is not None or device_type == "cpu"):
        generators = default_generator, *map(_generator_of, () if devices is None else devices)
        states = [(each, each.get_state()) for each in generators]
    try:
        yield
    finally:
        restore(states)


def _generator_of(device: devices.Device) -> Generator:
    index = devices.placed(device).index
    return default_generator if index is None else cuda_generator(index)


def snapshot() -> list[tuple[Generator, Tensor]]:
    generators = default_generator, _for_new_gpus, *_for_gpus.values()
    return [(each, each.get_state()) for each in generators]


def restore(states: list[tuple[Generator, Tensor]]) -> None:
    for generator, state in states:
        if generator is _for_new_gpus:  # Also reseed the GPU generators that were created since.
            seed_gpus(generator.set_state(state).initial_seed())
        else:
            generator.set_state(state)


initial_seed = default_generator.initial_seed
get_rng_state = default_generator.get_state


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
