"""A delay planted in one layer's backward shows in that layer's span, and nothing else changes."""

import dataclasses
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trace_client as tc
from tests.support.models import DELAY, Net, Slow, batch, linear, slow_backward

DELAY_NS = DELAY * 1e9


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extras: dict


class Opaque:
    __slots__ = ("logits",)

    def __init__(self, logits):
        self.logits = logits


def relu_():
    return nn.ReLU(inplace=True)


def with_aside(net, x):
    net.aside = net.slow(x).sum()
    return net.a(x)


def checkpointed(reentrant):
    def compute(net, x):
        return net.b(checkpoint(net.block, net.a(x), use_reentrant=reentrant))

    return Net(compute, a=linear(), block=nn.Sequential(linear(), Slow(), nn.Tanh()), b=linear())


def two(compute):
    return Net(compute, a=linear(), slow=Slow())


# Each is a model, and the path of the module that is to blame.
CASES = {
    "first layer": lambda: (nn.Sequential(Slow(first=True), linear()), "0"),
    "last layer": lambda: (nn.Sequential(linear(), Slow()), "1"),
    "the model itself": lambda: (Slow(), ""),
    "nested": lambda: (nn.Sequential(linear(), nn.Sequential(nn.Tanh(), Slow()), linear()), "1.1"),
    "in place after a view": lambda: (
        nn.Sequential(linear(), Slow(first=True), relu_(), linear()),
        "1",
    ),
    "in place on its input": lambda: (nn.Sequential(linear(), relu_(), Slow(), relu_()), "2"),
    "identity beside it": lambda: (nn.Sequential(nn.Identity(), Slow(), nn.Identity()), "1"),
    "residual": lambda: (two(lambda net, x: (h := net.a(x)) + net.slow(h)), "slow"),
    "earlier branch": lambda: (two(lambda net, x: net.slow(x) * net.a(x)), "slow"),
    "later branch": lambda: (two(lambda net, x: net.a(x) * net.slow(x)), "slow"),
    "keyword input": lambda: (two(lambda net, x: net.slow(input=net.a(input=x))), "slow"),
    "dict output": lambda: (
        two(lambda net, x: {"logits": net.slow(x), "unused": net.a(x)}),
        "slow",
    ),
    "dataclass": lambda: (two(lambda net, x: Output(net.a(net.slow(x)), {"n": 1})), "slow"),
    "opaque output": lambda: (two(lambda net, x: Opaque(net.a(net.slow(x)))), "slow"),
    "loss kept aside": lambda: (two(with_aside), "slow"),
    "between layers": lambda: (
        Net(lambda net, x: net.b(slow_backward(net.a(x))), a=linear(), b=linear()),
        "",
    ),
    "sibling branch": lambda: (
        Net(lambda net, x: slow_backward(h := net.a(x)) + net.b(h), a=linear(), b=linear()),
        "",
    ),
    "checkpoint": lambda: (checkpointed(reentrant=False), "block.1"),
    "reentrant checkpoint": lambda: (checkpointed(reentrant=True), "block.1"),
}


def gradients(model):
    model.zero_grad()
    output = model(batch())
    logits = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
    (logits.square().sum() + getattr(model, "aside", 0)).backward()
    return [None if p.grad is None else p.grad.tolist() for p in model.parameters()]


def slowest(traced):
    rows = traced.rows(group_by="module")
    return max(
        ((key, row) for key, row in rows.items() if "backward" in key[1]),
        key=lambda item: item[1]["self_ns"],
    )


@pytest.mark.parametrize("case", CASES)
def test_the_delay_is_in_the_right_layer_and_gradients_are_identical(traced, case):
    model, guilty = CASES[case]()
    untraced = gradients(model)
    tc.watch(model)
    assert gradients(model) == untraced
    (path, _), row = slowest(traced)
    assert (path, row["calls"]) == (guilty, 1)
    assert row["self_ns"] >= DELAY_NS
    rows = traced.rows(group_by="module")
    assert rows["", f"{type(model).__name__}.backward"]["total_ns"] >= row["total_ns"]
    assert not [span for span in traced.spans() if "error" in span["args"]]


def test_a_delay_in_the_loss_is_in_no_layer(traced):
    model = nn.Sequential(linear(), linear())
    tc.watch(model)
    slow_backward(model(slow_backward(batch().requires_grad_()))).sum().backward()
    assert traced.rows()["backward"]["self_ns"] >= 2 * DELAY_NS


def test_each_call_of_a_shared_module_has_one_span(traced):
    shared = linear()
    model = nn.Sequential(shared, shared, nn.Sequential(shared))
    tc.watch(model)
    (model(batch()) + model(batch(1))).sum().backward()
    calls = traced.calls()
    assert calls["Linear.forward"] == calls["Linear.backward"] == 6


def test_a_loss_on_a_captured_inner_output(traced):
    model, captured = nn.Sequential(nn.Sequential(nn.Sequential(Slow(), linear()))), []
    model[0][0][0].register_forward_hook(lambda module, inputs, output: captured.append(output))
    tc.watch(model)
    model(batch())
    captured[0].sum().backward()
    assert slowest(traced)[0] == ("0.0.0", "Slow.backward")
    assert "Linear.backward" not in traced.calls()


def test_backward_on_another_thread(traced, perfetto):
    model = nn.Sequential(Slow(), linear())
    tc.watch(model)
    thread = threading.Thread(target=model(batch()).sum().backward)
    thread.start()
    thread.join()
    assert slowest(traced)[0] == ("0", "Slow.backward")
    assert traced.spans("Slow.backward")[0]["tid"] != traced.spans("Slow.forward")[0]["tid"]
    perfetto(traced.collector, traced.run)


def test_a_retained_graph_gets_spans_each_time(traced):
    model = nn.Sequential(linear(), linear())
    tc.watch(model)
    loss = model(batch()).sum()
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert traced.calls()["Linear.backward"] == 6


def test_autograd_grad_and_double_backward(traced):
    def penalty_gradients():
        model.zero_grad()
        inputs = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        slope.square().sum().backward()
        return [None if p.grad is None else p.grad.tolist() for p in model.parameters()]

    model = nn.Sequential(linear(), nn.Tanh(), linear())
    untraced = penalty_gradients()
    tc.watch(model)
    assert penalty_gradients() == untraced
    assert traced.calls()["backward"] == 2
    assert traced.calls()["Tanh.backward"] == 2


def test_function_transforms_give_the_same_results(traced):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).square().sum()

    def per_sample():
        found = torch.func.vmap(torch.func.grad(loss), (None, 0))(
            dict(model.named_parameters()), batch()
        )
        return [value.tolist() for value in found.values()]

    model = nn.Sequential(linear(), nn.Tanh(), linear())
    untraced = per_sample()
    tc.watch(model)
    assert per_sample() == untraced
    assert traced.calls()["Linear.forward"] == 2


def test_a_backward_that_raises_closes_its_spans_as_failed(traced):
    def fail(gradient):
        raise FloatingPointError

    model = nn.Sequential(linear(), linear())
    model[0].weight.register_hook(fail)
    tc.watch(model)
    with pytest.raises(FloatingPointError):
        model(batch()).sum().backward()
    failed = [(s["name"], s["args"].get("module")) for s in traced.spans() if "error" in s["args"]]
    assert failed == [("backward", None), ("Sequential.backward", ""), ("Linear.backward", "0")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_labelled_and_balanced(traced, perfetto, reentrant):
    model = checkpointed(reentrant)
    tc.watch(model)
    gradients(model)
    recomputed = {s["args"]["module"] for s in traced.spans() if s["args"].get("recomputed")}
    assert recomputed == {"block", "block.0", "block.1", "block.2"}
    assert [span["name"] for span in traced.spans() if span["args"].get("unfinished")] == ["step"]
    assert traced.calls()["forward"] == traced.calls()["backward"] == 1
    perfetto(traced.collector, traced.run)
