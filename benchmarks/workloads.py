"""The training steps that overhead is measured on."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn


@dataclasses.dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    pairs: int  # How many traced and untraced blocks are compared.
    block_steps: int
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.SGD

    def __post_init__(self) -> None:
        torch.set_num_threads(1)
        self.optimizer = self.optimizer_class(self.model.parameters(), lr=1e-4)

    def step(self) -> None:
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def tiny() -> Workload:
    """101 modules on tensors so small that the step is all interpreter and dispatcher."""
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(25))
    model, inputs = nn.Sequential(*blocks), torch.randn(2, 4, 8)
    return Workload(model, lambda: model(inputs).square().mean(), pairs=150, block_steps=5)


def tiny_adamw() -> Workload:
    """The optimizer adds many operators and no module, which costs only tracers of operators."""
    return dataclasses.replace(tiny(), optimizer_class=torch.optim.AdamW, pairs=100)


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50_000, (1, 16))
    return Workload(model, lambda: model(tokens, labels=tokens).loss, pairs=30, block_steps=1)
