import copy
import gc
import pickle
import weakref

import pytest
from twins import as_in_torch, counting

import refflow


def product(lib):
    class Product(lib.nn.Module):
        def forward(self, x, y, scale=1):
            return x * y * scale, 7, x + y

    return Product()


@as_in_torch
def test_hooks_see_and_replace_keyword_arguments(lib):
    layer, x = product(lib), counting(lib, 2)
    layer.register_forward_pre_hook(lambda m, args, kwargs: (args, {"scale": 3}), with_kwargs=True)
    layer.register_forward_hook(lambda m, args, kwargs, out: (out, kwargs), with_kwargs=True)
    return layer(x, x, scale=2)


@as_in_torch
def test_global_hooks_run_first_and_always_call_survives_an_error(lib):
    layer, log = lib.nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *seen: log.append("plain"))
    layer.register_forward_hook(lambda *seen: log.append("always"), always_call=True, prepend=True)
    with lib.nn.modules.module.register_module_forward_hook(lambda *seen: log.append("global")):
        layer(lib.ones(2))
        with pytest.raises(RuntimeError):
            layer(lib.ones(3))
    layer(lib.ones(2))
    return log


@pytest.mark.parametrize("tracked", [(True, True), (True, False)])
@as_in_torch
def test_backward_hooks_see_and_replace_gradients(lib, tracked):
    layer, log = product(lib), []
    x, y = (counting(lib, 2, grad=each) for each in tracked)

    def hook(module, grad_inputs, grad_outputs):
        log.append((grad_inputs, grad_outputs))
        return grad_inputs[0] + 1, grad_inputs[1]

    layer.register_full_backward_pre_hook(lambda m, grads: (grads[0] * 2, *grads[1:]))
    layer.register_full_backward_hook(hook)
    layer(x, y)[0].sum().backward()
    return log, x.grad, y.grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
@as_in_torch
def test_backward_hooks_run_without_input_gradients_and_on_the_last_op(lib):
    first, last, log = lib.nn.Linear(1, 1), lib.nn.Identity(), []
    first.register_full_backward_hook(lambda m, *grads: log.append(grads))
    last.register_backward_hook(lambda m, *grads: log.append(grads))
    last(-first(lib.ones(1))).sum().backward()
    return log


@as_in_torch
def test_state_hooks_and_extra_state_take_part_in_a_round_trip(lib):
    class Counter(lib.nn.Module):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    def rename(module, state, prefix, *rest):
        state[prefix + "kept"] = state.pop(prefix + "old")

    model = lib.nn.Sequential(Counter())
    model[0].kept = lib.nn.Buffer(lib.ones(1))
    model[0].scratch = lib.nn.Buffer(lib.ones(1), persistent=False)
    model[0].register_state_dict_post_hook(lambda m, state, prefix, meta: state.update(note=1))
    model[0].register_load_state_dict_pre_hook(rename)
    model.register_load_state_dict_post_hook(lambda m, keys: keys.unexpected_keys.remove("note"))
    model.load_state_dict({"0.old": lib.zeros(1), "0._extra_state": 5, "note": 1})
    return model.state_dict(), [name for name, _ in model.named_buffers()]


@as_in_torch
def test_only_an_old_checkpoint_may_lack_the_batch_count(lib):
    layer = lib.nn.BatchNorm1d(1)
    state = layer.state_dict()
    del state["num_batches_tracked"]
    return [layer.load_state_dict(each, strict=False) for each in (state, dict(state))]


@as_in_torch
def test_attributes_follow_direct_edits_of_the_tables(lib):
    layer, other = lib.nn.Linear(1, 1), lib.nn.Linear(1, 1)
    assert layer.weight is layer.weight
    layer._parameters["weight"] = lib.ones(1)
    del other._parameters["weight"]
    found = [hasattr(x, "weight") for x in (layer, other, lib.nn.Linear)]
    return layer.weight, found, "weight" in dir(other)


@as_in_torch
def test_a_subclass_can_intercept_its_parameters(lib):
    class Zeroed(lib.nn.Linear):
        def __getattr__(self, name):
            found = super().__getattr__(name)
            return found.detach() * 0 if name in ("weight", "bias") else found

    plain = lib.nn.Linear(1, 1)
    assert plain.weight is plain.weight
    return Zeroed(1, 1).weight.abs()


@as_in_torch
def test_members_are_reached_by_path(lib):
    model = lib.nn.Sequential(lib.nn.Sequential(lib.nn.ReLU()))
    model.set_submodule("0.0", lib.nn.BatchNorm1d(2), strict=True)
    with pytest.raises(AttributeError):
        model.get_parameter("0.0.running_var")
    return model.get_parameter("0.0.weight"), model.get_buffer("0.0.running_var")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_lazy_module_has_hooks_of_its_own(duplicate):
    lazy = refflow.nn.LazyBatchNorm1d()
    twin = duplicate(lazy)
    twin(refflow.rand(2, 3))
    assert not twin._forward_pre_hooks
    assert twin.running_var.shape == (3,)
    assert lazy._forward_pre_hooks
    assert lazy.has_uninitialized_params()


def test_a_module_is_freed_without_the_garbage_collector():
    layer = refflow.nn.LazyLinear(1)
    layer.load_state_dict(refflow.nn.Linear(1, 1).state_dict())
    reference = weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert reference() is None
    finally:
        gc.enable()
