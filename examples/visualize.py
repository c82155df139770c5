"""See inside a trained model: each layer's shape, size and gradient, and each head's attention weights.

python examples/visualize.py --prompt "But soft, what light" --plot inside.png
"""

import json
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from torch import Tensor, nn

import common
import gpt


@torch.no_grad()
def compute_attention_maps(model: gpt.GPT, ids: Tensor) -> Tensor:
    """Return (layers, H, T, T): how much each token (a row) attends to each token (a column)."""
    maps = []

    def record_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
        maps.append(gpt.compute_attention(q, k, torch.eye(k.size(2))))  # weights @ identity = weights
        return gpt.compute_attention(q, k, v)

    with patch("torch.nn.functional.scaled_dot_product_attention", record_attention):  # the kernel hides its weights
        model(ids[None])
    return torch.cat(maps)


def print_layers(model: gpt.GPT, ids: Tensor) -> None:
    """The gradients are those of predicting each character of the prompt from the ones before."""
    shapes: dict[nn.Module, tuple[int, ...]] = {}
    for layer in model.modules():
        layer.register_forward_hook(lambda layer, _, output: shapes.update({layer: tuple(output.shape)}))
    gpt.compute_loss(model, ids[None]).backward()
    print(f"{'layer':26}{'output':>16}{'parameters':>12}{'gradient norm':>15}")
    for name, layer in model.named_modules():
        if layer in shapes:
            norm = nn.utils.get_total_norm([p.grad for p in layer.parameters() if p.grad is not None])
            print(f"{name or 'model':26}{shapes[layer]!s:>16}{common.count_parameters(layer):12,}{norm:15.4f}")


def find_fonts(text: str) -> list[str]:
    """Return the default font, then installed ones that have the characters which it lacks."""
    names = []
    missing = {ord(character) for character in text if character.isprintable()}
    for path in [font_manager.findfont("DejaVu Sans"), *sorted(font_manager.findSystemFonts())]:
        if missing and (found := missing & set(font_manager.get_font(path).get_charmap())):
            font_manager.fontManager.addfont(path)  # matplotlib's cached list may be older than the font
            names.append(font_manager.get_font(path).family_name)
            missing -= found
    return names


def plot_figure(maps: Tensor, text: str, log_path: Path) -> Figure:
    layer_count, head_count, T, _ = maps.shape
    inches = min(max(3, T / 7), 8)  # the side of one map
    figure = Figure(figsize=(inches * layer_count, inches * head_count + 2.5), layout="constrained")
    grid = figure.add_gridspec(1 + head_count, layer_count, height_ratios=[2.5] + [inches] * head_count)
    curves = figure.add_subplot(grid[0, :])
    curves.set(xlabel="step", ylabel="loss (nats)", title="" if log_path.exists() else f"no {log_path.name}")
    log = [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []
    for name in ("train_loss", "val_loss"):
        curves.plot([entry["step"] for entry in log], [entry[name] for entry in log], "o-", label=name)
    curves.legend()
    labels = [character if character.isprintable() else repr(character)[1:-1] for character in text]
    font_size = min(9, 60 * inches / T)
    for layer, head in product(range(layer_count), range(head_count)):
        axes = figure.add_subplot(grid[1 + head, layer])
        axes.imshow(maps[layer, head].numpy(), vmin=0, vmax=1, cmap="Blues")
        axes.set_title(f"layer {layer}, head {head}")
        axes.tick_params(axis="x", pad=11)
        axes.set_xticks(range(T), labels, fontsize=font_size, va="baseline")
        axes.set_yticks(range(T), labels, fontsize=font_size)
    return figure


def run_visualize(checkpoint: Path, prompt: str | None, plot: Path) -> None:
    model, tokenizer = gpt.load(checkpoint)
    prompt = prompt or gpt.generate(model, tokenizer, [""], gpt.Sampling(max_new_tokens=24, seed=1))[0]
    ids = tokenizer.encode(prompt)[-model.config.block_size :]
    gpt.require(len(ids) >= 2, "--prompt needs two characters: one to read and one to predict")
    print_layers(model, ids)
    text = tokenizer.decode(ids)
    log_path = (checkpoint if checkpoint.is_dir() else checkpoint.parent) / "log.jsonl"
    with rc_context({"font.family": find_fonts("a" + text), "text.parse_math": False}):
        plot_figure(compute_attention_maps(model, ids), text, log_path).savefig(plot)
    print(f"Wrote {plot}")


def main() -> None:
    parser = common.build_parser(__doc__, run_visualize)
    parser.add_argument("--checkpoint", type=Path, default="out/best.pt")
    parser.add_argument("--prompt", help="by default, a text that the model generates")
    parser.add_argument("--plot", type=Path, default="inside.png")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
