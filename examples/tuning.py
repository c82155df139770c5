"""The fine-tuning driver. It records the starting model as step 0 of an ordinary run, and then resumes that run.

So gpt.train evaluates along the way and survives a kill, and best.pt stays the starting model until a better one comes.
"""

import io
import re
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import adapters
import common
import gpt
import readers
import records
from language_model import LanguageModel

MAX_EPOCHS = 2.2  # a trained model memorizes a short text within a few


def check_output_directory(out: Path, overwrite: bool) -> None:
    # A run that was killed before its first save leaves only settings, beside its lock file.
    has_weights = any(path.suffix in (".pt", ".safetensors", ".bin") for path in out.glob("*"))
    has_settings = any(out.glob("*config.json")) and not (out / ".lock0").exists()
    if (has_weights or has_settings) and not overwrite:
        raise FileExistsError(f"{out} holds a run or a model: use --resume, --overwrite or a new --out")


def format_chats(loaded: LanguageModel, path: str | Path, text: str, encoding: str) -> str:
    """If the file holds chat records, return them in the model's chat format, and otherwise its text."""
    is_json = Path(path).suffix.lower() in readers.JSON_SUFFIXES
    if not is_json or not re.search(f'(?i)"({"|".join(records.CHAT_FIELDS)})"\\s*:', text):
        return text

    def format_record(record: Any) -> str:
        return loaded.format_chat(records.read_messages(record))

    reader = readers.Reader(encoding)
    return gpt.normalize("".join(reader.read_records(Path(path), reader.read_text(Path(path)), [], format_record)))


def configure(loaded: LanguageModel, text: str, use_lora: bool, flags: dict) -> gpt.Config:
    config = loaded.configure_finetuning(text, use_lora, **flags)
    for name in loaded.fixed_settings:
        value = getattr(loaded.model.config, name)
        gpt.require(getattr(config, name) == value, f"{name} is {value} in the checkpoint")

    token_count = len(loaded.tokenizer.encode(gpt.split_text(text)[0]))
    is_long_enough = min(token_count, len(text) // 10) > config.block_size
    gpt.require(is_long_enough, f"{config.data} is too short for block_size {config.block_size}")
    max_steps = max(1, int(MAX_EPOCHS * token_count / gpt.count_step_tokens(config)))
    return loaded.configure_finetuning(text, use_lora, **{"steps": min(config.steps, max_steps)} | flags)


@torch.no_grad()
def save_step_zero(loaded: LanguageModel, text: str) -> None:
    device = gpt.get_device(loaded.model.config.device)
    model = loaded.model.to(device)
    with gpt.lock_directory(model.config.out):
        loaded.save_settings(Path(model.config.out))
        with redirect_stderr(io.StringIO()):  # gpt.train describes the run
            run = gpt.Run(model, loaded.tokenizer, text, gpt.Optimizer(model), torch.amp.GradScaler(enabled=False))

        first_batch = gpt.get_batches(run.train_ids, 1, model.config)[0]
        train_loss = gpt.compute_loss(model, first_batch.to(device)).item()
        val_loss = gpt.evaluate(model, run.val_ids)
        losses = dict(train_loss=train_loss * run.train_scale, val_loss=val_loss * run.val_scale)
        run.log.append(dict(step=0, **losses, grad_norm=0.0, tokens_per_s=0, seconds=0.0))
        run.save()


def start_run(load: Callable, checkpoint: str, lora_rank: int | None, flags: dict) -> tuple[LanguageModel, str]:
    gpt.require(len(flags["data"]) == 1 and flags.get("out"), "give one text as --data, and a new directory as --out")
    flags = flags | {"data": flags["data"][0]}
    source = common.get_run_directory(checkpoint)
    gpt.require(source.resolve() != Path(flags["out"]).resolve(), "--out must not hold the --checkpoint")
    check_output_directory(Path(flags["out"]), flags.get("overwrite", False) or gpt.RANK > 0)
    text = gpt.read_text(flags["data"], flags.get("encoding", "utf-8"))

    loaded = load(checkpoint)
    text = format_chats(loaded, flags["data"], text, flags.get("encoding", "utf-8"))
    old_vocab_size = len(loaded.tokenizer.vocabulary)
    loaded.extend_vocabulary(text, flags.get("seed", gpt.Config.seed))
    loaded.model.config = configure(loaded, text, lora_rank is not None, flags)
    if lora_rank is not None:
        adapters.add_adapters(loaded.model, lora_rank)

        # No adapter can tell new characters apart, so their embeddings have to be trained.
        loaded.model.tokens.requires_grad_(len(loaded.tokenizer.vocabulary) > old_vocab_size)

    if gpt.RANK == 0:
        save_step_zero(loaded, text)
    return loaded, text


def resume_run(load: Callable, lora_rank: int | None, flags: dict) -> tuple[LanguageModel, str]:
    text, config = gpt.read_inputs(**flags)
    path = Path(config.out, "last.pt")
    loaded = load(path)
    loaded.model.config = config
    text = format_chats(loaded, config.data, text, config.encoding)

    checkpoint = gpt.read_checkpoint(path)
    saved_rank = adapters.find_rank(checkpoint["weights"])
    gpt.require(lora_rank in (None, saved_rank), f"resuming cannot change the LoRA rank from {saved_rank}")
    if saved_rank:
        adapters.add_adapters(loaded.model, saved_rank)
        trained_shapes = [moments.shape[2:] for moments in checkpoint["moments"]]
        loaded.model.tokens.requires_grad_(loaded.model.tokens.weight.shape in trained_shapes)
    return loaded, text


def finetune(load: Callable, checkpoint: str, lora_rank: int | None = None, **flags: Any) -> None:
    """Train the model that load(checkpoint) gives, by the flags of `gpt.py train`."""
    if flags.get("resume"):
        loaded, text = resume_run(load, lora_rank, flags)
    else:
        loaded, text = start_run(load, checkpoint, lora_rank, flags)
    model = loaded.model
    model.config = replace(model.config, resume=True, overwrite=False)
    log = gpt.train(model, loaded.tokenizer, text)
    if gpt.RANK > 0:
        return

    # Loading merges any adapters, and saving writes the files that this kind of model is shared in.
    out = Path(model.config.out)
    load(out / "best.pt").save(out)

    train_ids, val_ids = map(loaded.tokenizer.encode, gpt.split_text(text))
    best = gpt.find_best(log, gpt.is_foreign(val_ids, train_ids, len(loaded.tokenizer.vocabulary)))
    trained_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    print(f"trained {trained_count / common.count_parameters(model):.1%} of the parameters")
    print(f"val_loss in nats per character: {log[0]['val_loss']:.4f} before, {best['val_loss']:.4f} after")
    if best["step"] == 0:
        print(f"Training did not improve the model, so {out} holds it unchanged. Try a lower --lr, or more text.")
    print(f'python examples/models.py sample --checkpoint "{out}"')


def add_flags(parser: ArgumentParser) -> None:
    gpt.add_flags(parser, gpt.Config())
    for action in parser._actions:
        action.help = str(action.help).partition(" [")[0]  # the defaults depend on the model
    parser.epilog = "docs/examples.md gives the defaults for each kind of model."
    parser.add_argument("--lora-rank", type=int, help="train only adapters of this rank, which takes less memory")
