"""refflow: PyTorch's semantics as readable NumPy, with C and CUDA kernels held to that text."""

from importlib import import_module as _import_module
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from refflow import (
    amp,
    autograd,
    backends,
    cuda,
    fft,
    linalg,
    masked,
    nn,
    ops,
    optim,
    random,
    serialization,
    signal,
    special,
    testing,
    utils,
    version,
)
from refflow.amp import GradScaler, autocast
from refflow.amp.autocast_mode import (
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from refflow.autograd.anomaly import (
    is_anomaly_check_nan_enabled,
    is_anomaly_enabled,
    set_anomaly_enabled,
)
from refflow.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from refflow.core import op as _op
from refflow.core.backend import get_backend, set_backend
from refflow.core.devices import device, get_default_device, set_default_device
from refflow.core.dtypes import (
    bfloat16,
    bool,
    complex32,
    complex64,
    complex128,
    dtype,
    finfo,
    float16,
    float32,
    float64,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from refflow.core.layout import Size, layout, memory_format
from refflow.core.modes import get_default_dtype, is_grad_enabled, set_default_dtype
from refflow.core.printing import set_printoptions
from refflow.core.random import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from refflow.core.switches import (
    are_deterministic_algorithms_enabled,
    get_deterministic_debug_mode,
    get_float32_matmul_precision,
    is_deterministic_algorithms_warn_only_enabled,
    set_deterministic_debug_mode,
    set_float32_matmul_precision,
    use_deterministic_algorithms,
)
from refflow.core.tensor import Tensor
from refflow.core.threads import get_num_threads, set_num_threads
from refflow.ops.storages import TypedStorage, UntypedStorage
from refflow.ops.tensor_types import set_default_tensor_type
from refflow.ops.tensor_types import tensor_type as _tensor_type
from refflow.serialization import load, save

__version__ = version.__version__

short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
chalf, cfloat, cdouble = complex32, complex64, complex128

BoolTensor = _tensor_type(bool)
ByteTensor = _tensor_type(uint8)
CharTensor = _tensor_type(int8)
ShortTensor = _tensor_type(int16)
IntTensor = _tensor_type(int32)
LongTensor = _tensor_type(int64)
HalfTensor = _tensor_type(float16)
BFloat16Tensor = _tensor_type(bfloat16)
FloatTensor = _tensor_type(float32)
DoubleTensor = _tensor_type(float64)

newaxis = None

strided, sparse_coo = layout.strided, layout.sparse_coo
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d

if TYPE_CHECKING:
    from refflow import distributions
    from refflow._typed.functions import *  # noqa: F403
else:
    globals().update(_op.namespace(""))

    def __getattr__(name):
        """Loads the namespaces that most programs never use."""
        if name in ("distributions",):
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
