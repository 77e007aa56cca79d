"""What refflow lacks, but libraries import, subclass or test for. Using any of it raises."""

from __future__ import annotations

from typing import Any, NoReturn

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


def refuse(path: str) -> NoReturn:
    raise NotImplementedError(f"refflow lacks torch.{path}")


def lacking(path: str) -> type:
    """A class, so that it can be a base, an annotation or the second argument of `isinstance`."""
    module, _, name = f"torch.{path}".rpartition(".")
    members = {"__new__": lambda *args, **kwargs: refuse(path), "__module__": module}
    return type(name, (), members | {"__doc__": "refflow lacks this, and calling it raises."})


def names() -> dict[str, Any]:
    paths = [f"{module}.{name}" for module, listed in _NAMES.items() for name in listed.split()]
    return {path.lstrip("."): lacking(path.lstrip(".")) for path in paths}
