"""What refflow lacks, but libraries import, subclass or test for. Using any of it raises."""

from __future__ import annotations

from typing import Any, NoReturn

from refflow.core.tensor import dtypes

_NAMES = {
    "": "SymBool SymFloat SymInt Event Stream ScriptModule",
    "_C": "Graph Value ScriptModule _ExcludeDispatchKeyGuard",
    "_custom_ops": "get_ctx",
    "_dynamo": "OptimizedModule",
    "_higher_order_ops.associative_scan": "associative_scan",
    "_dynamo.eval_frame": "OptimizedModule",
    "_subclasses": "FakeTensor",
    "_subclasses.fake_tensor": "FakeTensor",
    "ao.quantization": "DeQuantStub QConfig QuantStub convert fuse_modules prepare",
    "cuda": "CUDAGraph StreamContext graph",
    "distributed": "DeviceMesh init_device_mesh",
    "distributed._composable.fsdp": "fully_shard",
    "distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
    "distributed.algorithms.join": "Join",
    "distributed.device_mesh": "DeviceMesh init_device_mesh",
    "distributed.fsdp": (
        "CPUOffloadPolicy FSDPModule FullyShardedDataParallel MixedPrecisionPolicy fully_shard"
    ),
    "distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "distributed.tensor": "DTensor Partial Replicate Shard distribute_tensor",
    "distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "distributed.tensor.placement_types": "Partial Placement Replicate Shard _StridedShard",
    "export": "Dim ExportedProgram export load save",
    "fx": "Graph GraphModule Node Proxy Tracer symbolic_trace",
    "fx.graph_module": "GraphModule _CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
    "fx.node": "Node Target",
    "fx.proxy": "Proxy",
    "hub": "help list load",
    "jit": "RecursiveScriptModule ScriptFunction ScriptModule freeze load save trace trace_module",
    "nn.attention.flex_attention": (
        "AuxRequest BlockMask _DEFAULT_SPARSE_BLOCK_SIZE create_block_mask flex_attention"
    ),
    "nn.quantized": "FloatFunctional",
    "onnx.symbolic_opset11": "select squeeze unsqueeze",
    "overrides": "TorchFunctionMode",
    "quantization": "quantize_dynamic",
    "utils.checkpoint": "get_device_states set_device_states",
    "utils.cpp_extension": "load load_inline",
    "utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
}
# Libraries ask `finfo` about some of these as they are imported.
_DTYPES: dict[str, dtypes.Limits | None] = {
    "float8_e4m3fn": (8, 2**-3, 448.0, 2**-6, 0),
    "float8_e4m3fnuz": (8, 2**-3, 240.0, 2**-7, 0),
    "float8_e5m2": (8, 2**-2, 57344.0, 2**-14, 0),
    "float8_e5m2fnuz": (8, 2**-2, 57344.0, 2**-15, 0),
    "float8_e8m0fnu": None,
    "float4_e2m1fn_x2": None,
}


def refuse(path: str) -> NoReturn:
    raise NotImplementedError(f"refflow lacks torch.{path}")


def lacking(path: str) -> type:
    """A class, so that it can be a base, an annotation or the second argument of `isinstance`."""
    module, _, name = f"torch.{path}".rpartition(".")
    members = {"__new__": lambda *args, **kwargs: refuse(path), "__module__": module}
    return type(name, (), members | {"__doc__": "refflow lacks this, and calling it raises."})


class _LackingDtype(dtypes.dtype):
    """It can be a key or be compared. An op that asks for its size or its kind raises."""

    def __init__(self, name: str, limits: dtypes.Limits | None) -> None:
        self.name = name
        if limits:
            dtypes.FLOAT_LIMITS[self] = limits

    def to_real(self) -> dtypes.dtype:
        return self if self in dtypes.FLOAT_LIMITS else refuse(self.name)

    def __getattribute__(self, attribute: str) -> Any:
        if attribute.startswith("_") or attribute in ("name", "to_real"):
            return super().__getattribute__(attribute)
        refuse(self.name)


def names() -> dict[str, Any]:
    paths = [f"{module}.{name}" for module, listed in _NAMES.items() for name in listed.split()]
    found: dict[str, Any] = {path.lstrip("."): lacking(path.lstrip(".")) for path in paths}
    return found | {name: _LackingDtype(name, limits) for name, limits in _DTYPES.items()}
