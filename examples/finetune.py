"""Train an existing model further on another text, into a new run that sample, serve.py and --resume accept.

    python examples/finetune.py --checkpoint out --data other.txt --out out-other

It takes the flags of `gpt.py train`. The model's shape comes from the checkpoint; steps and regularization are scaled
to the new text.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

import common
import gpt

ARCHITECTURE = ("n_layer", "n_head", "n_embd", "block_size", "rotary", "token_shift", "qk_norm", "relu")
MAX_EPOCHS = 2.2


def extend_vocabulary(model: gpt.GPT, tokenizer: gpt.Tokenizer, text: str) -> gpt.Tokenizer:
    """Append the text's new characters. The old ones keep their ids and embeddings, and so their logits."""
    new_characters = sorted(set(text) - set(tokenizer.vocabulary))
    old = model.tokens.weight.detach()
    # A new embedding near the mean gets an average logit, so it takes little probability from the old characters.
    new = old.mean(0) + 0.1 * old.std() * torch.randn(len(new_characters), old.size(1))
    model.tokens = nn.Embedding.from_pretrained(torch.cat([old, new]), freeze=False)
    return gpt.Tokenizer(tokenizer.vocabulary + new_characters)


def run_finetune(checkpoint: str, **flags: Any) -> None:
    if flags.get("resume"):
        return gpt.run_train(**flags)
    gpt.require(len(flags["data"]) == 1 and "out" in flags, "give the new text as --data, and a new directory as --out")
    source_directory = Path(checkpoint) if Path(checkpoint).is_dir() else Path(checkpoint).parent
    gpt.require(source_directory.resolve() != Path(flags["out"]).resolve(), "--out must not hold the --checkpoint")
    model, tokenizer = gpt.load(checkpoint)
    architecture = {name: getattr(model.config, name) for name in ARCHITECTURE}
    for name, value in architecture.items():
        gpt.require(flags.get(name, value) == value, f"{name} is {value} in the checkpoint")
    [flags["data"]] = flags["data"]
    text = gpt.read_text(flags["data"], flags.get("encoding", "utf-8"))
    flags = {"muon": model.config.muon} | architecture | flags
    config = gpt.configure(text, **flags)
    # A trained model needs smaller steps, and memorizes a short text within a few epochs.
    default = gpt.configure(text)
    default_epochs = default.steps * default.batch_size * default.block_size / max(1, len(text))
    flags = {"lr": config.lr / 3, "steps": math.ceil(config.steps * min(1, MAX_EPOCHS / default_epochs))} | flags
    model.config = gpt.configure(text, **flags)
    torch.manual_seed(config.seed)
    tokenizer = extend_vocabulary(model, tokenizer, text)
    gpt.require(len(text) // 10 > config.block_size, f"{flags['data']} is too short for block_size {config.block_size}")
    loss_before = gpt.evaluate(model, tokenizer.encode(gpt.split_text(text)[1]))
    log = gpt.train(model, tokenizer, text)
    print(f"val_loss: {loss_before:.4f} before, {min(entry['val_loss'] for entry in log):.4f} after")
    print(f'python gpt.py sample --checkpoint "{config.out}"')


def main() -> None:
    parser = common.build_parser(__doc__, run_finetune)
    parser.add_argument("--checkpoint", default="out/best.pt", help="the model to start from")
    gpt.add_flags(parser, gpt.configure("a" * 10**6))
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
