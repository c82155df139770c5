"""What the example scripts share: their flags, a short training run, and stop strings."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gpt

CORPUS = Path(__file__).parent.parent / "input.txt"


def build_parser(description: str | None, run: Callable[..., None]) -> argparse.ArgumentParser:
    """Return a parser for gpt.run_command, which calls `run` with the flags as keyword arguments."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, conflict_handler="resolve")
    parser.set_defaults(run=run)
    return parser


class StoreOnce(argparse.Action):
    """Refuses a repeated flag, of which argparse would silently keep only the last."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        gpt.require(getattr(namespace, self.dest) is self.default, f"give one {flag}, or see examples/prepare.py")
        setattr(namespace, self.dest, value)


def add_data_flags(parser: argparse.ArgumentParser, default: Path | None = None, required: bool = False) -> None:
    parser.add_argument("--data", type=Path, action=StoreOnce, default=default, required=required, help="a text file")
    parser.add_argument("--encoding", default="utf-8", help="that file's encoding")


def build_comparison_parser(description: str | None, run: Callable[..., None]) -> argparse.ArgumentParser:
    parser = build_parser(description, run)
    add_data_flags(parser, CORPUS)
    parser.add_argument("--steps", type=int, default=300, help="for each model that is trained")
    return parser


def build_model(text: str, tokenizer: gpt.Tokenizer, steps: int) -> gpt.GPT:
    """Return an untrained model of the default shape, which trains in memory."""
    return gpt.GPT(gpt.configure(text, steps=steps, eval_every=steps, out=""), len(tokenizer.vocabulary))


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
