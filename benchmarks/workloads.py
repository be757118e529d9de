"""The training steps that overhead is measured on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    pairs: int  # How many traced and untraced blocks are compared.
    block_steps: int

    def __post_init__(self) -> None:
        torch.set_num_threads(1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, foreach=True)

    def step(self) -> None:
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def tiny() -> Workload:
    """101 modules on tensors so small that the step is all interpreter and dispatcher."""
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(25))
    model, inputs = nn.Sequential(*blocks), torch.randn(2, 4, 8)
    return Workload(model, lambda: model(inputs).square().mean(), pairs=150, block_steps=5)


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50_000, (1, 16))
    return Workload(model, lambda: model(tokens, labels=tokens).loss, pairs=30, block_steps=1)
