"""refflow: PyTorch's semantics as readable NumPy, with C and CUDA kernels tested against it."""

from importlib import import_module as _import_module
from math import e as e, inf as inf, nan as nan, pi as pi
from typing import TYPE_CHECKING

from refflow import _compiled  # isort: skip (it must come before the modules that it stands in for)
from refflow import (
    _local_tensor,
    amp as amp,
    autograd as autograd,
    backends as backends,
    cuda as cuda,
    fft as fft,
    linalg as linalg,
    masked as masked,
    multiprocessing as multiprocessing,
    nn as nn,
    ops as ops,
    optim as optim,
    overrides as overrides,
    quasirandom as quasirandom,
    random as random,
    sbp as sbp,
    serialization as serialization,
    signal as signal,
    sparse as sparse,
    special as special,
    testing as testing,
    utils as utils,
    version as version,
    vision as vision,
)
from refflow.amp import GradScaler as GradScaler, autocast as autocast
from refflow.amp.autocast_mode import (
    get_autocast_dtype as get_autocast_dtype,
    is_autocast_enabled as is_autocast_enabled,
    set_autocast_dtype as set_autocast_dtype,
    set_autocast_enabled as set_autocast_enabled,
)
from refflow.autograd.anomaly import (
    is_anomaly_check_nan_enabled as is_anomaly_check_nan_enabled,
    is_anomaly_enabled as is_anomaly_enabled,
    set_anomaly_enabled as set_anomaly_enabled,
)
from refflow.autograd.grad_mode import (
    enable_grad as enable_grad,
    inference_mode as inference_mode,
    is_inference as is_inference,
    is_inference_mode_enabled as is_inference_mode_enabled,
    no_grad as no_grad,
    set_grad_enabled as set_grad_enabled,
)
from refflow.core.dispatch import op as _op
from refflow.core.dispatch.backend import get_backend as get_backend, set_backend as set_backend
from refflow.core.interop.dlpack import from_dlpack as from_dlpack, to_dlpack as to_dlpack
from refflow.core.lazy_imports import defined_later as _defined_later
from refflow.core.random import (
    Generator as Generator,
    default_generator as default_generator,
    get_rng_state as get_rng_state,
    initial_seed as initial_seed,
    manual_seed as manual_seed,
    seed as seed,
    set_rng_state as set_rng_state,
)
from refflow.core.state import (
    get_default_dtype as get_default_dtype,
    is_grad_enabled as is_grad_enabled,
    set_default_dtype as set_default_dtype,
)
from refflow.core.switches import (
    are_deterministic_algorithms_enabled as are_deterministic_algorithms_enabled,
    get_deterministic_debug_mode as get_deterministic_debug_mode,
    get_float32_matmul_precision as get_float32_matmul_precision,
    is_deterministic_algorithms_warn_only_enabled as is_deterministic_algorithms_warn_only_enabled,
    set_deterministic_debug_mode as set_deterministic_debug_mode,
    set_float32_matmul_precision as set_float32_matmul_precision,
    use_deterministic_algorithms as use_deterministic_algorithms,
)
from refflow.core.tensor import Tensor as Tensor
from refflow.core.tensor.devices import (
    device as device,
    get_default_device as get_default_device,
    set_default_device as set_default_device,
)
from refflow.core.tensor.dtypes import (
    bfloat16 as bfloat16,
    bool as bool,
    complex32 as complex32,
    complex64 as complex64,
    complex128 as complex128,
    dtype as dtype,
    finfo as finfo,
    float4_e2m1fn_x2 as float4_e2m1fn_x2,
    float8_e4m3fn as float8_e4m3fn,
    float8_e4m3fnuz as float8_e4m3fnuz,
    float8_e5m2 as float8_e5m2,
    float8_e5m2fnuz as float8_e5m2fnuz,
    float8_e8m0fnu as float8_e8m0fnu,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    iinfo as iinfo,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from refflow.core.tensor.metadata import (
    Size as Size,
    layout as layout,
    memory_format as memory_format,
)
from refflow.core.tensor.printing import set_printoptions as set_printoptions
from refflow.core.tensor.storage import OutOfMemoryError as OutOfMemoryError
from refflow.core.threads import (
    get_num_threads as get_num_threads,
    set_num_threads as set_num_threads,
)
from refflow.ops.creation.storages import (
    TypedStorage as TypedStorage,
    UntypedStorage as UntypedStorage,
)
from refflow.ops.deprecated.storage_types import storage_type as _storage_type
from refflow.ops.deprecated.tensor_types import (
    set_default_tensor_type as set_default_tensor_type,
    tensor_type as _tensor_type,
)
from refflow.serialization import load as load, save as save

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

BoolStorage = _storage_type("BoolStorage", bool)
ByteStorage = _storage_type("ByteStorage", uint8)
CharStorage = _storage_type("CharStorage", int8)
ShortStorage = _storage_type("ShortStorage", int16)
IntStorage = _storage_type("IntStorage", int32)
LongStorage = _storage_type("LongStorage", int64)
HalfStorage = _storage_type("HalfStorage", float16)
BFloat16Storage = _storage_type("BFloat16Storage", bfloat16)
FloatStorage = _storage_type("FloatStorage", float32)
DoubleStorage = _storage_type("DoubleStorage", float64)
ComplexFloatStorage = _storage_type("ComplexFloatStorage", complex64)
ComplexDoubleStorage = _storage_type("ComplexDoubleStorage", complex128)

newaxis = None

strided, sparse_coo = layout.strided, layout.sparse_coo
sparse_csr, sparse_csc = layout.sparse_csr, layout.sparse_csc
sparse_bsr, sparse_bsc = layout.sparse_bsr, layout.sparse_bsc
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d

if TYPE_CHECKING:
    from refflow import (
        distributed as distributed,
        distributions as distributions,
        env as env,
        func as func,
        onerec as onerec,
        onnx as onnx,
        profiler as profiler,
    )
    from refflow._typed.functions import *  # noqa: F403
    from refflow.distributed.sharding.conversion import to_global as to_global
    from refflow.distributed.sharding.partial_fc import (
        distributed_partial_fc_sample as distributed_partial_fc_sample,
    )
    from refflow.distributed.sharding.placements import placement as placement
    from refflow.func import vmap as vmap
    from refflow.graph import compile as compile
    from refflow.onerec import decode_onerec as decode_onerec, read_onerec as read_onerec
else:
    globals().update(_op.namespace(""))

    def __getattr__(name):
        """Loads the namespaces that most programs never use."""
        namespaces = "distributed distributions env func graph onerec onnx profiler"
        if name in namespaces.split():
            return _import_module(f"{__name__}.{name}")
        if name == "compile":
            return _import_module(f"{__name__}.graph").compile
        if name == "vmap":
            return _import_module(f"{__name__}.func").vmap
        return _later(name)

    _later = _defined_later(
        __name__,
        read_onerec="onerec",
        decode_onerec="onerec",
        placement="distributed.sharding.placements",
        to_global="distributed.sharding.conversion",
        distributed_partial_fc_sample="distributed.sharding.partial_fc",
    )
