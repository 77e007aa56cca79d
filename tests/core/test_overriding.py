import copy
import pickle

import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


def names(*values):
    return [type(value).__name__ for value in values]


@as_in_torch
def test_results_keep_the_subclass_also_where_a_plain_call_has_a_plan(torch):
    class Mine(torch.Tensor):
        pass

    def results(x, plain):
        functional = torch.nn.functional
        return [
            *(x + plain, plain + x, 2 * x, -x, x @ plain, x[0], x[:, 1], x.T, x.to(torch.float32)),
            *(torch.cat([plain, x]), torch.add(plain, other=x), functional.linear(plain, x)),
            *(*x.max(0), *x.split(1), x.detach(), x.clone().add_(1), x.type(torch.int64)),
            *(x.new_zeros(1), torch.ones_like(x), plain[x.long() % 2]),
        ]

    plain = counting(torch, 2, 2)
    before, found = results(plain, plain), results(plain.as_subclass(Mine), plain)
    return names(*before), names(*found), found, names(*results(plain, plain))


@as_in_torch
def test_the_most_derived_class_wins_and_parameters_stay_out(torch):
    class Base(torch.Tensor):
        pass

    class Derived(Base):
        pass

    class Weight(torch.nn.Parameter):
        pass

    base, derived, weight = Base([1, 2]), Derived([3, 4]), Weight(torch.ones(2))
    return names(base + derived, derived + base, weight * 2, weight * base), repr(derived)


def test_unrelated_subclasses_do_not_mix():
    assert_both_raise(lambda t: type("A", (t.Tensor,), {})([1]) + type("B", (t.Tensor,), {})([1]))


@as_in_torch
def test_a_handler_sees_the_outermost_call_alone(torch):
    seen = []
    watched = torch.nn.functional.softmax, torch.exp, torch.Tensor.__getitem__, torch.Tensor.sum

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func in watched:
                seen.append((watched.index(func), len(args), [kind.__name__ for kind in types]))
            return super().__torch_function__(func, types, args, kwargs)

    torch.exp(torch.nn.functional.softmax(Logged([[1, 2]]), dim=1))[0].sum()
    return seen


@as_in_torch
def test_a_subclass_has_a_constructor_of_its_own_and_gradients_pass_through_it(torch):
    class Labelled(torch.Tensor):
        def __new__(cls, data, label):
            return super().__new__(cls, data)

        def __init__(self, data, label):
            self.label = label

    w, x = torch.ones(2, requires_grad=True), Labelled([2, 3], "cat")
    (w * x).square().sum().backward()
    leaf = torch.Tensor._make_subclass(Labelled, w, True)
    return x.label, names(w.grad, leaf), w.grad, leaf.is_leaf, leaf.requires_grad


@as_in_torch
def test_an_object_that_is_no_tensor_can_take_over(torch):
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return f"{len(args)} arguments and {sorted(kwargs or {})}"

    x, has = torch.ones(1), torch.overrides.has_torch_function
    answers = torch.mean(Duck()), torch.add(x, Duck(), alpha=2), torch.cat([x, Duck()]), x * Duck()
    return answers, has([x, Duck()]), has([x, torch.nn.Parameter(x)])


class Tagged(refflow.Tensor):
    pass


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_class_and_attributes(copied):
    x = Tagged([1, 2])
    x.tag = "a"
    found = copied(x)
    assert (type(found), found.tag, found.tolist()) == (Tagged, "a", [1, 2])
