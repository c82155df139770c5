"""Grouped-query attention: several heads share one key and one value, so the KV cache shrinks.

Run `python examples/gqa.py`. It prints the cache's size and the loss beside the plain model's.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import gpt


class GroupedQueryAttention(gpt.CausalSelfAttention):
    """Each of the H heads has its own query. They form G groups, and each group shares one key and one value."""

    def __init__(self, config: gpt.Config, group_count: int) -> None:
        super().__init__(config)
        H, G = config.n_head, group_count
        gpt.require(G > 0 and H % G == 0, f"n_head {H} cannot be divided into {G} groups")
        self.group_count = G
        self.qkv = nn.Linear(config.n_embd, (H + 2 * G) * config.n_embd // H, bias=False)

    def forward(self, x: Tensor, rope: tuple, cache: dict | None) -> Tensor:
        B, T, C = x.shape
        H, G = self.config.n_head, self.group_count

        heads = self.qkv(x).view(B, T, H + 2 * G, C // H).transpose(1, 2)
        qk, v = heads.tensor_split([H + G], dim=1)
        if self.config.qk_norm:
            qk = torch.layer_norm(qk, [C // H])
        if self.config.rotary:
            qk = gpt.apply_rope(qk, *rope)
        q, k = qk.tensor_split([H], dim=1)  # (B, H, T, D) and (B, G, T, D)

        # The cache holds G keys and values for each token, not H. The kernel gives each head those of its group.
        if cache is not None:
            k, v = gpt.update_kv_cache(self, k, v, cache)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=T > 1, enable_gqa=True)
        return self.out(y.transpose(1, 2).reshape(B, T, C))


def group_heads(model: gpt.GPT, groups: int) -> gpt.GPT:
    for block in model.blocks:
        block.attention = GroupedQueryAttention(model.config, groups)
    model.initialize_weights()
    return model


@torch.no_grad()
def measure_cache_bytes(model: gpt.GPT) -> int:
    """Return the size of the keys and values that sampling keeps for one row with a full context."""
    cache: dict = {}
    model.cpu()(torch.zeros(1, model.config.block_size, dtype=torch.long), cache)
    return sum(cache[block.attention].nbytes for block in model.blocks)


def run_comparison(data: Path, encoding: str, steps: int, groups: int) -> None:
    text = gpt.read_text(data, encoding)
    tokenizer = gpt.Tokenizer(text)
    plain = common.build_model(text, tokenizer, steps)
    grouped = group_heads(common.build_model(text, tokenizer, steps), groups)
    for name, model in {"plain": plain, "grouped": grouped}.items():
        loss = gpt.train(model, tokenizer, text)[-1]["val_loss"]
        print(f"{name}: loss {loss:.3f}, cache {measure_cache_bytes(model) // 1024} KiB a row")


def main() -> None:
    parser = common.build_comparison_parser(__doc__, run_comparison)
    parser.add_argument("--groups", type=int, default=1, help="heads of keys and values")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
