"""See inside a trained model: each layer's shape, size and gradient, and each head's attention weights.

python examples/visualize.py --prompt "But soft, what light" --plot inside.png
"""

import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import common
import decoding
import gpt
import models


class AttentionRecorder(TorchFunctionMode):
    """Sees each call to a torch function. The attention kernel hides its weights, so compute them from its inputs."""

    def __init__(self) -> None:
        self.maps: list[Tensor] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            q, k, _ = args
            k = k.repeat_interleave(q.size(1) // k.size(1), dim=1)  # a group of heads may share its keys
            self.maps.append(gpt.compute_attention(q, k, torch.eye(k.size(2))))  # weights @ identity = weights
        return function(*args, **kwargs or {})


@torch.no_grad()
def compute_attention_maps(model: gpt.GPT, ids: Tensor) -> Tensor:
    """Return (layers, H, T, T): how much each token (a row) attends to each token (a column)."""
    with AttentionRecorder() as recorder:
        model(ids[None])
    return torch.cat(recorder.maps)


def print_layers(model: gpt.GPT, ids: Tensor) -> None:
    """The gradients are those of predicting each token of the prompt from the ones before."""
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


def plot_figure(maps: Tensor, tokens: list[str], log_path: Path) -> Figure:
    layer_count, head_count, T, _ = maps.shape
    inches = min(max(3, T / 7), 8, 60 / max(layer_count, head_count))  # the side of one map
    figure = Figure(figsize=(inches * layer_count, inches * head_count + 2.5), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[2.5, inches * head_count], squeeze=False).flat
    curves = top.add_subplot()
    curves.set(xlabel="step", ylabel="nats per character", title="" if log_path.exists() else f"no {log_path.name}")
    log = [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []
    for name in ("train_loss", "val_loss"):
        curves.plot([entry["step"] for entry in log], [entry[name] for entry in log], "o-", label=name)
    curves.legend()

    # Tick labels take most of the drawing time, so only the outer maps have them.
    labels = [token if token.isprintable() else repr(token)[1:-1] for token in tokens]
    font_size = min(9, 60 * inches / T)
    grid = bottom.subplots(head_count, layer_count, squeeze=False, subplot_kw=dict(xticks=[], yticks=[]))
    for layer, head in product(range(layer_count), range(head_count)):
        grid[head, layer].imshow(maps[layer, head].numpy(), vmin=0, vmax=1, cmap="Blues")
        grid[head, layer].set_title(f"layer {layer}, head {head}", y=1)
    for axes in grid[-1]:
        axes.set_xticks(range(T), labels, fontsize=font_size, rotation=0 if max(map(len, tokens)) == 1 else 90)
    for axes in grid[:, 0]:
        axes.set_yticks(range(T), labels, fontsize=font_size)
    return figure


def run_visualize(checkpoint: str, prompt: str | None, plot: Path) -> None:
    loaded = models.load(checkpoint)
    prompt = prompt or loaded.generate([""], [gpt.Sampling(max_new_tokens=24, seed=1)])[0]
    ids = loaded.tokenizer.encode(prompt)[-loaded.model.config.block_size :]
    gpt.require(len(ids) >= 2, "--prompt needs two tokens: one to read and one to predict")
    print_layers(loaded.model, ids)

    decoder = decoding.RowDecoder(loaded.tokenizer)
    tokens = [decoder.decode(loaded.tokenizer.decode([index])) or "" for index in ids]
    log_path = common.get_run_directory(checkpoint) / "log.jsonl"
    with rc_context({"font.family": find_fonts("a" + "".join(tokens)), "text.parse_math": False}):
        plot_figure(compute_attention_maps(loaded.model, ids), tokens, log_path).savefig(plot)
    print(f"Wrote {plot}")


def main() -> None:
    parser = common.build_parser(__doc__, run_visualize)
    common.add_model_flag(parser)
    parser.add_argument("--prompt", help="by default, a text that the model generates")
    parser.add_argument("--plot", type=Path, default="inside.png")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
