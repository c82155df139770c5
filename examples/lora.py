"""LoRA: freeze a trained model, and adapt it to another text through a few low-rank matrices.

Run `python examples/lora.py`. With no flags it trains a model, then adapts it to upper case.
The adapters are merged into an ordinary checkpoint, in a new directory that it names.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import common
import finetune
import gpt


class LoRAAdapter(nn.Module):
    """Replaces a weight (out, in) by weight + up @ down, which has only rank * (out + in) parameters to train."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.down = nn.Parameter(torch.randn(rank, columns) / columns**0.5)
        self.up = nn.Parameter(torch.zeros(rows, rank))  # zero, so the model starts unchanged

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def add_adapters(model: gpt.GPT, rank: int) -> None:
    gpt.require(1 <= rank <= model.config.n_embd, f"the LoRA rank must be from 1 to {model.config.n_embd}, not {rank}")
    model.requires_grad_(False)
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear):
            parametrize.register_parametrization(layer, "weight", LoRAAdapter(layer.weight, rank))


def merge_adapters(model: gpt.GPT) -> None:
    """Write each sum into its weight, so that the adapters cost nothing from here on."""
    for layer in list(model.modules()):
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=True)


def run_lora(data: Path | None, encoding: str, steps: int, checkpoint: str | None, rank: int, out: Path | None) -> None:
    gpt.require(not (out and out.exists()), f"--out {out} already exists")
    text = gpt.read_text(data, encoding) if data else gpt.read_text(common.CORPUS)[-300_000:].upper()
    if checkpoint:
        model, base_tokenizer = gpt.load(checkpoint)
    else:
        corpus = gpt.read_text(common.CORPUS)
        base_tokenizer = gpt.Tokenizer(corpus)
        model = common.build_model(corpus, base_tokenizer, steps)
        gpt.train(model, base_tokenizer, corpus)
        model.cpu()
    tokenizer = finetune.extend_vocabulary(model, base_tokenizer, text)
    val_ids = tokenizer.encode(gpt.split_text(text)[1])
    loss_before = gpt.evaluate(model, val_ids)

    model.config = replace(model.config, steps=steps, eval_every=steps, device="auto", precision="auto")
    model.config = replace(model.config, muon=False, lr=0.01, weight_decay=0.0)
    add_adapters(model, rank)
    # No adapter can tell new characters apart, so their embeddings have to be trained.
    model.tokens.requires_grad_(len(tokenizer.vocabulary) > len(base_tokenizer.vocabulary))
    trained_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    gpt.train(model, tokenizer, text)
    merge_adapters(model.cpu())

    out = out or Path(tempfile.mkdtemp(prefix="out-lora-", dir="."))
    out.mkdir(parents=True, exist_ok=True)
    gpt.save(out / "best.pt", model, tokenizer)
    print(f"trained {trained_count / common.count_parameters(model):.1%} as many parameters")
    print(f"loss on the new text: {loss_before:.3f} before, {gpt.evaluate(model, val_ids):.3f} after")
    print(f'python gpt.py sample --checkpoint "{out / "best.pt"}"')


def main() -> None:
    parser = common.build_comparison_parser(__doc__, run_lora)
    parser.set_defaults(data=None)
    parser.add_argument("--checkpoint", help="the model to adapt; by default, one is trained")
    parser.add_argument("--rank", type=int, default=4, help="the rank of each adapter")
    parser.add_argument("--out", type=Path, help="a new directory for the merged best.pt")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
