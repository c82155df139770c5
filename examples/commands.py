"""The subcommands that every kind of model has: sample, chat, serve and finetune. A kind supplies its `load`."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial
from typing import Any

import chat
import common
import gpt
import serve
import tuning
from language_model import LanguageModel


def run_sample(load: Callable, checkpoint: str, device: str, **flags: Any) -> None:
    gpt.print_samples(load(checkpoint, device).stream, **flags)


def load_for_server(load: Callable, checkpoint: str) -> LanguageModel:
    """Load on the thread that will run the model, since each thread that uses torch gets its own pool of workers."""
    return serve.EXECUTOR.submit(load, checkpoint, "auto").result()


def add_core_command(commands: Any, name: str, description: str, run: Callable) -> ArgumentParser:
    """Add a subcommand that takes the flags of gpt.py's subcommand of that name."""
    parent = gpt.build_parser()[1].choices[name]
    command = commands.add_parser(name, help=description, parents=[parent], conflict_handler="resolve")
    command.set_defaults(run=run)
    return command


def build_parser(description: str | None, load: Callable, default_model: str) -> tuple[ArgumentParser, Any]:
    """Return the parser, and its subcommands."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    add_core_command(commands, "sample", "continue a prompt", partial(run_sample, load))

    command = commands.add_parser("chat", help="hold a conversation, a line for each turn")
    command.set_defaults(run=partial(chat.run_chat, load))
    command.add_argument("--system", help="a system message")
    command.add_argument("--device", default="auto")
    gpt.add_flags(command, gpt.Sampling())

    command = commands.add_parser("serve", help="serve over HTTP", conflict_handler="resolve")
    serve.add_flags(command, partial(serve.run_server, load=lambda name: load_for_server(load, name).stream))

    command = commands.add_parser("finetune", help="train further on a text")
    command.set_defaults(run=partial(tuning.finetune, load))
    tuning.add_flags(command)

    for command in commands.choices.values():
        common.add_model_flag(command, default_model)
    return parser, commands
