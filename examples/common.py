"""What the example scripts share: their flags, a short training run, and stop strings."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

import gpt

CORPUS = Path(__file__).parent.parent / "input.txt"


def build_parser(description: str | None, run: Callable[..., None]) -> argparse.ArgumentParser:
    """Return a parser for gpt.run_command, which calls `run` with the flags as keyword arguments."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(run=run)
    return parser


def add_data_flags(parser: argparse.ArgumentParser, default: Path | None = None, required: bool = False) -> None:
    parser.add_argument("--data", type=Path, default=default, required=required, help="a text file")
    parser.add_argument("--encoding", default="utf-8", help="that file's encoding")


def build_comparison_parser(description: str | None, run: Callable[..., None]) -> argparse.ArgumentParser:
    parser = build_parser(description, run)
    add_data_flags(parser, CORPUS)
    parser.add_argument("--steps", type=int, default=300, help="for each model that is trained")
    return parser


def build_model(text: str, tokenizer: gpt.Tokenizer, steps: int) -> gpt.GPT:
    """Return an untrained model of the default shape, with the same initial weights each time."""
    config = gpt.configure(text, steps=steps, eval_every=steps)
    torch.manual_seed(config.seed)
    return gpt.GPT(config, len(tokenizer.vocabulary))


def train_in_temporary_directory(model: gpt.GPT, tokenizer: gpt.Tokenizer, text: str) -> float:
    """Train without touching any saved run, and return the final validation loss."""
    print_status = gpt.print_status

    def print_without_resume(message: str, end: str = "\n") -> None:  # a temporary run cannot be resumed
        print_status(message.removesuffix("saved for --resume"), end)

    with tempfile.TemporaryDirectory() as directory, patch("gpt.print_status", print_without_resume):
        model.config = replace(model.config, out=directory)
        log = gpt.train(model, tokenizer, text)
    model.cpu()
    return log[-1]["val_loss"]


def get_validation_text(text: str) -> str:
    return text[len(text) * 9 // 10 :]


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


class StopFilter:
    """Cuts streamed text before the first stop string, which may arrive in several pieces."""

    def __init__(self, stops: list[str]) -> None:
        self.stops = stops
        self.pending = ""  # text that may be the start of a stop string
        self.stopped = False

    def feed(self, text: str) -> str:
        """Return the text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        text = self.pending + text
        matches = [text.index(stop) for stop in self.stops if stop in text]
        if matches:
            self.stopped = True
            self.pending = ""
            return text[: min(matches)]
        starts = (index for index in range(len(text)) if any(stop.startswith(text[index:]) for stop in self.stops))
        safe_length = next(starts, len(text))
        self.pending = text[safe_length:]
        return text[:safe_length]
