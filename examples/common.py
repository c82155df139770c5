"""What the example scripts share: their flags, and a model for comparisons."""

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


def add_model_flag(parser: argparse.ArgumentParser, default: str | None = "out/best.pt") -> None:
    description = f"a run's directory, a checkpoint, a transformers directory or a hub name [{default}]"
    parser.add_argument("--checkpoint", "--model", default=default, help=description)


def build_comparison_parser(description: str | None, run: Callable[..., None]) -> argparse.ArgumentParser:
    parser = build_parser(description, run)
    add_data_flags(parser, CORPUS)
    parser.add_argument("--steps", type=int, default=300, help="for each model that is trained")
    return parser


def build_model(text: str, tokenizer: gpt.Tokenizer, steps: int) -> gpt.GPT:
    """Return an untrained model of the default shape, which trains in memory."""
    return gpt.GPT(gpt.configure(text, steps=steps, eval_every=steps, out=""), len(tokenizer.vocabulary))


def get_run_directory(checkpoint: str | Path) -> Path:
    return Path(checkpoint).parent if Path(checkpoint).is_file() else Path(checkpoint)


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
