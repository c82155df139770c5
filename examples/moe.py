"""A mixture of experts: many MLPs instead of one, and a router that selects a few for each token.

Run `python examples/moe.py`. It prints each expert's load, and the loss beside the plain model's.
"""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import common
import gpt


class MixtureOfExperts(nn.Module):
    """Replaces a block's MLP. A token's output is the gate-weighted sum of its top_k experts' outputs."""

    def __init__(self, mlp: nn.Module, n_embd: int, expert_count: int, top_k: int) -> None:
        super().__init__()
        gpt.require(1 <= top_k <= expert_count, f"--top-k {top_k} must be from 1 to --experts {expert_count}")
        self.top_k = top_k
        self.experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(expert_count))
        self.router = nn.Linear(n_embd, expert_count, bias=False)
        self.routing_bias = nn.Buffer(torch.zeros(expert_count))  # steers the selection, and has no gradient
        self.load = nn.Buffer(torch.zeros(expert_count), persistent=False)  # a moving average of token counts

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)  # (B * T, C): each token is routed by itself
        gates = self.router(tokens).float().softmax(-1)  # (B * T, experts)
        selected = (gates + self.routing_bias).topk(self.top_k).indices  # (B * T, top_k)
        output = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows = (selected == index).any(-1).nonzero()[:, 0]
            # Weighting by the gate is what trains the router, since the selection has no gradient.
            output.index_add_(0, rows, expert(tokens[rows]) * gates[rows, index, None])
        if self.training and torch.is_grad_enabled():
            self.balance_load(selected.flatten().bincount(minlength=len(self.experts)).float())
        return output.view_as(x)

    def balance_load(self, load: Tensor) -> None:
        """An expert with more tokens learns faster and so gets still more. Bias the router toward the others."""
        self.routing_bias.add_(0.005 * (load.mean() - load).sign())
        self.load.lerp_(load, 0.05)


def add_experts(model: gpt.GPT, expert_count: int, top_k: int) -> list[MixtureOfExperts]:
    model.config = replace(model.config, cuda_graph=False)  # a graph cannot replay shapes that depend on the data
    layers = []
    for block in model.blocks:
        layer = MixtureOfExperts(block.get_submodule("mlp"), model.config.n_embd, expert_count, top_k)
        block.mlp = layer
        layers.append(layer)
    model.initialize_weights()
    return layers


def run_comparison(data: Path, encoding: str, steps: int, experts: int, top_k: int) -> None:
    text = gpt.read_text(data, encoding)
    tokenizer = gpt.Tokenizer(text)
    plain = common.build_model(text, tokenizer, steps)
    mixture = common.build_model(text, tokenizer, steps)
    layers = add_experts(mixture, experts, top_k)
    for name, model in {"plain": plain, "experts": mixture}.items():
        loss = gpt.train(model, tokenizer, text)[-1]["val_loss"]
        print(f"{name}: loss {loss:.3f}, {common.count_parameters(model):,} parameters")
    for index, layer in enumerate(layers):
        print(f"block {index} load:", *(f"{fraction:.0%}" for fraction in layer.load / layer.load.sum()))


def main() -> None:
    parser = common.build_comparison_parser(__doc__, run_comparison)
    parser.add_argument("--experts", type=int, default=4, help="MLPs in each block")
    parser.add_argument("--top-k", type=int, default=2, help="how many of them process each token")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
