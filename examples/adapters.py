"""LoRA: freeze a model, and train beside each matrix W (out, in) two thin ones, so that it acts as W + up @ down."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpt


def add_adapter_output(layer: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    """Two thin products cost little, and the backward pass needs no gradient for W."""
    return output + F.linear(F.linear(inputs[0], layer.get_parameter("lora_down")), layer.get_parameter("lora_up"))


def add_adapters(model: gpt.GPT, rank: int) -> None:
    gpt.require(1 <= rank <= model.config.n_embd, f"the LoRA rank must be from 1 to {model.config.n_embd}, not {rank}")
    generator = torch.Generator().manual_seed(model.config.seed)
    model.requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            layer.lora_down = nn.Parameter(down)
            layer.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))  # zero, so the model starts unchanged
            layer.register_forward_hook(add_adapter_output)


def find_rank(weights: dict[str, Tensor]) -> int | None:
    return next((len(tensor) for name, tensor in weights.items() if name.endswith(".lora_down")), None)


def merge_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of an ordinary model that computes the same, so that the adapters cost nothing."""
    merged = dict(weights)
    for layer in [name.removesuffix(".lora_up") for name in weights if name.endswith(".lora_up")]:
        update = merged.pop(f"{layer}.lora_up") @ merged.pop(f"{layer}.lora_down")
        merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + update
    return merged
