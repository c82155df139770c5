"""Run OpenAI's pretrained GPT-2 in gpt.GPT, with gpt.py's cache, sampler and training loop.

    python examples/gpt2.py sample --prompt "The meaning of life is"
    python examples/gpt2.py finetune --data input.txt --out out-gpt2
    python examples/gpt2.py serve --model out-gpt2

transformers supplies only the weights and the tokenizer: `pip install -e ".[gpt2]"`.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import commands
import gpt
import pretrained
from language_model import LanguageModel

MODULE_NAMES = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"}  # ours to transformers'
BLOCK_MODULE_NAMES = {"norm1": "ln_1", "attention.qkv": "attn.c_attn", "attention.out": "attn.c_proj"}
BLOCK_MODULE_NAMES |= {"norm2": "ln_2", "mlp.0": "mlp.c_fc", "mlp.2": "mlp.c_proj"}


class GPT2(pretrained.PretrainedModel):
    """GPT-2 is the classic GPT, with biases and the tanh approximation of GELU."""

    model_type = "gpt2"

    @staticmethod
    def find_required_settings(settings: Any) -> dict[str, Any]:
        required = dict(activation_function="gelu_new", layer_norm_epsilon=1e-5)
        required |= dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        return required | dict(n_inner=settings.n_inner and 4 * settings.n_embd)

    @staticmethod
    def build_model(settings: Any) -> gpt.GPT:
        config = gpt.Config(settings.n_layer, settings.n_head, settings.n_embd, block_size=settings.n_positions)
        model = gpt.GPT(config, settings.vocab_size)
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                module.bias = nn.Parameter(torch.zeros(len(module.weight)))
            if isinstance(module, nn.GELU):
                module.approximate = "tanh"
        return model

    @staticmethod
    def get_weight_views(model: gpt.GPT) -> dict[str, Tensor]:
        names = dict(MODULE_NAMES)
        for index in range(model.config.n_layer):
            names |= {f"blocks.{index}.{ours}": f"h.{index}.{theirs}" for ours, theirs in BLOCK_MODULE_NAMES.items()}

        # transformers stores the matrices of GPT-2's Linear layers transposed.
        views = {}
        for our_name, their_name in names.items():
            module = model.get_submodule(our_name)
            for name, weight in module.state_dict().items():
                views[f"transformer.{their_name}.{name}"] = weight.t() if isinstance(module, nn.Linear) else weight
        return views

    @classmethod
    def convert(cls, loaded: LanguageModel) -> pretrained.PretrainedModel:
        """`textbook` is GPT-2 with biases of zero."""
        config = loaded.model.config
        refinements = " and ".join(name for name in ("token_shift", "qk_norm", "rotary") if getattr(config, name))
        advice = "train with `examples/llama.py train` or `--preset textbook`"
        gpt.require(not refinements, f"neither GPT-2 nor Llama can express this model with its {refinements}: {advice}")

        settings = pretrained.import_transformers().GPT2Config(
            vocab_size=len(loaded.tokenizer.vocabulary),
            n_layer=config.n_layer,
            n_head=config.n_head,
            n_embd=config.n_embd,
            n_positions=config.block_size,
            activation_function="relu" if config.relu else "gelu",
            architectures=["GPT2LMHeadModel"],
            **pretrained.SETTINGS_FROM_SCRATCH,
        )
        model = cls.build_model(settings)
        model.load_state_dict(model.state_dict() | loaded.model.state_dict())
        return cls(model, loaded.tokenizer, settings)


def load(name: str | Path, device: str = "cpu") -> LanguageModel:
    return pretrained.load(name, device, [GPT2])


def main() -> None:
    gpt.run_command(commands.build_parser(__doc__, load, "openai-community/gpt2")[0])


if __name__ == "__main__":
    main()
