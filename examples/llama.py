"""Llama, today's usual architecture, inside gpt.GPT. It differs from the classic GPT in four layers.

    python examples/llama.py chat
    python examples/llama.py finetune --data chats.jsonl --lora-rank 8 --out out-chat
    python examples/llama.py train --data input.txt --out out-llama

RMSNorm and SwiGLU are below. Grouped-query attention is in gqa.py, and RoPE is gpt.py's `rotary`.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import bpe
import commands
import gpt
import gqa
import pretrained
from language_model import LanguageModel

ARCHITECTURE: dict = dict(rotary=True, qk_norm=False, token_shift=False, relu=False)


# ==== The architecture ================================================================================================


class RMSNorm(nn.RMSNorm):
    """LayerNorm without subtracting the mean: x / sqrt(mean(x**2) + eps), and then a learned scale."""

    def forward(self, x: Tensor, cache: dict | None = None) -> Tensor:  # a block passes each norm the cache
        return super().forward(x)


class SwiGLU(nn.Module):
    """An MLP with a gate: one projection, through SiLU (x * sigmoid(x)), decides how much of another passes."""

    def __init__(self, C: int, hidden_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(C, hidden_size, bias=False)
        self.up_proj = nn.Linear(C, hidden_size, bias=False)
        self.down_proj = nn.Linear(hidden_size, C, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))  # (B, T, C)


def build_llama(config: gpt.Config, vocab_size: int, group_count: int, hidden_size: int, eps: float) -> gpt.GPT:
    model: Any = gpt.GPT(config, vocab_size)
    for block in model.blocks:
        block.norm1 = RMSNorm(config.n_embd, eps)
        block.attention = gqa.GroupedQueryAttention(config, group_count)
        block.norm2 = RMSNorm(config.n_embd, eps)
        block.mlp = SwiGLU(config.n_embd, hidden_size)
    model.norm = RMSNorm(config.n_embd, eps)
    model.initialize_weights()
    return model


# ==== transformers' names for it ======================================================================================


class Llama(pretrained.PretrainedModel):
    """RoPE pairs channels i and i + D / 2 in transformers too, so the weights need no reordering."""

    model_type = "llama"

    @staticmethod
    def find_required_settings(settings: Any) -> dict[str, Any]:
        required = dict(hidden_act="silu", attention_bias=False, mlp_bias=False, attention_dropout=0)
        required["head_dim"] = settings.hidden_size // settings.num_attention_heads
        unscaled_rope = dict(rope_type="default", rope_theta=settings.rope_parameters["rope_theta"])
        return required | dict(rope_parameters=unscaled_rope)

    @staticmethod
    def build_model(settings: Any) -> gpt.GPT:
        shape = dict(n_layer=settings.num_hidden_layers, n_head=settings.num_attention_heads)
        shape |= dict(n_embd=settings.hidden_size, block_size=settings.max_position_embeddings)
        layer_settings = settings.num_key_value_heads, settings.intermediate_size, settings.rms_norm_eps
        return build_llama(gpt.Config(**shape, **ARCHITECTURE), settings.vocab_size, *layer_settings)

    @staticmethod
    def get_weight_views(model: Any) -> dict[str, Tensor]:
        views = {"model.embed_tokens.weight": model.tokens.weight.data, "model.norm.weight": model.norm.weight.data}
        for index, block in enumerate(model.blocks):
            # transformers keeps the rows for queries, keys and values in three matrices.
            qkv = block.attention.qkv.weight.data
            C = model.config.n_embd
            weights = dict(q_proj=qkv[:C], o_proj=block.attention.out.weight.data)
            weights["k_proj"], weights["v_proj"] = qkv[C:].chunk(2)

            prefix = f"model.layers.{index}"
            views |= {f"{prefix}.self_attn.{name}.weight": weight for name, weight in weights.items()}
            views |= block.mlp.state_dict(prefix=f"{prefix}.mlp.")
            views |= block.norm1.state_dict(prefix=f"{prefix}.input_layernorm.")
            views |= block.norm2.state_dict(prefix=f"{prefix}.post_attention_layernorm.")
        return views

    @classmethod
    def convert(cls, loaded: LanguageModel) -> pretrained.PretrainedModel:
        model: Any = loaded.model
        settings = pretrained.import_transformers().LlamaConfig(
            vocab_size=len(loaded.tokenizer.vocabulary),
            num_hidden_layers=model.config.n_layer,
            num_attention_heads=model.config.n_head,
            hidden_size=model.config.n_embd,
            max_position_embeddings=model.config.block_size,
            intermediate_size=model.blocks[0].mlp.up_proj.out_features,
            rms_norm_eps=model.norm.eps,
            architectures=["LlamaForCausalLM"],
            **pretrained.SETTINGS_FROM_SCRATCH,
        )
        return cls(model, loaded.tokenizer, settings)


# ==== From scratch ====================================================================================================


class LongestMatchTokenizer(bpe.BPETokenizer):
    """Our subwords, matched without first cutting the text into words, since that is a tokenizer that llama.cpp has."""

    def __init__(self, vocabulary: list[str]) -> None:
        super().__init__(vocabulary)
        self.word_pattern = re.compile(r"[\s\S]+")


def build(config: gpt.Config, vocabulary: list[str]) -> LanguageModel:
    """Each head has its own keys and values. SwiGLU has three matrices, so 2.5C hidden channels stand for 4C."""
    for name, value in ARCHITECTURE.items():
        gpt.require(getattr(config, name) == value, f"Llama has {name} {value}")
    model = build_llama(config, len(vocabulary), config.n_head, hidden_size=config.n_embd * 5 // 2, eps=1e-5)
    return LanguageModel(model, LongestMatchTokenizer(vocabulary))


def configure(text: str, compression: float, **flags: Any) -> gpt.Config:
    """Without token shift and QK norm, a model needs a lower learning rate, and more steps than bpe.py's."""
    flags = ARCHITECTURE | flags
    config = gpt.configure(text, **flags)
    if config.preset == "textbook":
        return config
    flags = dict(lr=0.8 * config.lr) | flags
    if config.preset == "large" or compression < bpe.MIN_COMPRESSION:
        return gpt.configure(text, **flags)

    # Reading a text's subwords twice as often as its characters would overfit a short one, so stop at 9 epochs.
    step_characters = gpt.count_step_tokens(config) * compression
    steps = math.ceil(min(2.2 * config.steps / compression, 9 * len(text) / step_characters))
    flags = dict(n_layer=2, eps=1e-6, steps=steps) | flags
    weight_decay = min(1.8 * compression * gpt.configure(text, **flags).weight_decay, 15)
    flags.setdefault("weight_decay", round(weight_decay, 2))
    return gpt.configure(text, **flags)


def is_llama(weights: dict) -> bool:
    return "blocks.0.mlp.gate_proj.weight" in weights


def restore(checkpoint: dict) -> LanguageModel:
    gpt.require(is_llama(checkpoint["weights"]), "the checkpoint is not a Llama: use examples/models.py")
    return build(gpt.Config(**checkpoint["config"]), checkpoint["vocabulary"]).load_weights(checkpoint)


def load(name: str | Path, device: str = "cpu") -> LanguageModel:
    if pretrained.is_pretrained(name):
        return pretrained.load(name, device, [Llama])
    return restore(gpt.read_checkpoint(name)).move_to(device)


def main() -> None:
    parser, subcommands = commands.build_parser(__doc__, load, "HuggingFaceTB/SmolLM2-135M-Instruct")
    bpe.add_train_command(subcommands, load, build, configure)
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
