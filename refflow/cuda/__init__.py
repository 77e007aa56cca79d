"""PyTorch's `cuda` namespace, and control over ops that fall back from the GPU to the host.

The CUDA backend is imported on first use, which keeps `import refflow` fast.
"""

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import OutOfMemoryError
from refflow.cuda import amp
from refflow.cuda.gpus import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from refflow.cuda.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from refflow.cuda.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from refflow.cuda.streams import Event, Stream, current_stream, default_stream, set_stream, stream
from refflow.cuda.strictness import is_strict, round_trips, set_strict
from refflow.ops.deprecated.tensor_types import tensor_type

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "Event",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "OutOfMemoryError",
    "ShortTensor",
    "Stream",
    "amp",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_strict",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "round_trips",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_strict",
    "stream",
    "synchronize",
]

BoolTensor = tensor_type(dtypes.bool, True)
ByteTensor = tensor_type(dtypes.uint8, True)
CharTensor = tensor_type(dtypes.int8, True)
ShortTensor = tensor_type(dtypes.int16, True)
IntTensor = tensor_type(dtypes.int32, True)
LongTensor = tensor_type(dtypes.int64, True)
HalfTensor = tensor_type(dtypes.float16, True)
BFloat16Tensor = tensor_type(dtypes.bfloat16, True)
FloatTensor = tensor_type(dtypes.float32, True)
DoubleTensor = tensor_type(dtypes.float64, True)
