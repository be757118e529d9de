"""Small models, one with a known delay in its backward pass, and a loop to train them."""

import time

import torch
from torch import nn

DELAY = 0.08


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(DELAY)
        return gradient


slow_backward = _Sleep.apply


class Slow(nn.Linear):
    def __init__(self, first=False):
        super().__init__(4, 4)
        self.first = first

    def forward(self, input):
        if self.first:  # The delay is in the very last node that this layer runs.
            return nn.functional.linear(input, slow_backward(self.weight), self.bias)
        return slow_backward(super().forward(input))


class Net(nn.Module):
    """`Net(lambda net, x: ..., a=..., b=...)`"""

    def __init__(self, compute, **children):
        super().__init__()
        self.compute = compute
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.compute(self, *args, **kwargs)


def linear():
    return nn.Linear(4, 4)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(linear(), nn.ReLU(inplace=True), linear())


def batch(seed=0):
    return torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(seed))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, steps=3, loss_of=lambda output: output.square().mean()):
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model(batch(step)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def weights(model):
    return [parameter.detach().clone().tolist() for parameter in model.parameters()]
