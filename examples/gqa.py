"""Grouped-query attention: several heads share one key and one value, so the KV cache shrinks.

Run `python examples/gqa.py`. It prints the cache's size and the loss beside the plain model's.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

import common
import gpt


class GroupedProjection(nn.Linear):
    """Computes a query for each head, but a key and a value only for each group of heads."""

    def __init__(self, config: gpt.Config, groups: int) -> None:
        self.head_size = config.n_embd // config.n_head
        self.head_counts = [config.n_head, groups, groups]
        super().__init__(config.n_embd, sum(self.head_counts) * self.head_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = super().forward(x).unflatten(2, (-1, self.head_size)).split(self.head_counts, 2)
        group_size = q.size(2) // k.size(2)
        return torch.cat(
            [q, k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2)], 2
        )  # (B, T, 3H, D)


class GroupedQueryAttention(gpt.CausalSelfAttention):
    """The heads of a group have equal keys and values, so the cache keeps only the first head's."""

    def __init__(self, config: gpt.Config, groups: int) -> None:
        super().__init__(config)
        gpt.require(groups > 0 and config.n_head % groups == 0, f"--groups {groups} must divide {config.n_head} heads")
        self.group_size = config.n_head // groups
        self.qkv = GroupedProjection(config, groups)
        for layer in (self.qkv, self.out):
            nn.init.normal_(layer.weight, std=0.02)

    def update_cache(self, k: Tensor, v: Tensor, cache: dict) -> tuple[Tensor, ...]:
        k, v = super().update_cache(k[:, :: self.group_size], v[:, :: self.group_size], cache)  # (B, groups, T, D)
        return k.repeat_interleave(self.group_size, 1), v.repeat_interleave(self.group_size, 1)


def group_heads(model: gpt.GPT, groups: int) -> gpt.GPT:
    for block in model.blocks:
        block.attention = GroupedQueryAttention(model.config, groups)
    return model


@torch.no_grad()
def measure_cache_bytes(model: gpt.GPT) -> int:
    """Return the size of the keys and values that sampling keeps for one row."""
    cache: dict = {}
    model(torch.zeros(1, 1, dtype=torch.long), cache)
    return sum(cache[block.attention].nbytes for block in model.blocks)


def run_comparison(data: Path, encoding: str, steps: int, groups: int) -> None:
    text = gpt.read_text(data, encoding)
    tokenizer = gpt.Tokenizer(text)
    plain = common.build_model(text, tokenizer, steps)
    grouped = group_heads(common.build_model(text, tokenizer, steps), groups)
    for name, model in {"plain": plain, "grouped": grouped}.items():
        loss = common.train_in_temporary_directory(model, tokenizer, text)
        print(f"{name}: loss {loss:.3f}, cache {measure_cache_bytes(model) // 1024} KiB a row")


def main() -> None:
    parser = common.build_comparison_parser(__doc__, run_comparison)
    parser.add_argument("--groups", type=int, default=1, help="heads of keys and values")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
