"""Subword tokens: byte-pair encoding (BPE) merges frequent pairs, so that each step learns from more text.

python examples/bpe.py train --out out-bpe      # takes the flags of gpt.py train, and --subwords
python examples/bpe.py sample --checkpoint out-bpe --prompt "Romeo"
python examples/bpe.py serve --checkpoint out-bpe
python examples/bpe.py                          # trains on characters and on subwords, and compares them
"""

import math
import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import commands
import common
import gpt
import serve
from language_model import LanguageModel

MAX_TOKEN_LENGTH = 16
SUBWORDS = 1500
MIN_COUNT = 40  # a rarer token could not be learned well, so a short text gets a small vocabulary
MIN_COMPRESSION = 1.5  # below this, as in Chinese, a larger vocabulary costs more than it gains
ROUNDS = 8


def compile_word_pattern(characters: Iterable[str]) -> re.Pattern:
    r"""Match words, punctuation and white space. No token is learned across two matches.

    \w lacks the combining marks and joiners, with which scripts such as Devanagari write vowels, so add those given.
    """
    marks = "".join(c for c in characters if unicodedata.category(c).startswith("M") or c in "\u200c\u200d")
    return re.compile(rf" ?[\w{marks}]{{1,15}}| ?[^\w\s{marks}]{{1,8}}\n{{0,2}}|[\s]{{1,16}}")


def split_word(word: str, vocabulary: Container[str]) -> list[str]:
    """Take the longest token that starts the word, again and again."""
    tokens = []
    start = 0
    while start < len(word):
        token = word[start : start + MAX_TOKEN_LENGTH]
        while token not in vocabulary:
            token = token[:-1]
        tokens.append(token)
        start += len(token)
    return tokens


def learn_vocabulary(text: str, subwords: int) -> list[str]:
    """Start from characters, not bytes, so no token splits one. Each round adds the most frequent adjacent pairs."""
    gpt.require(0 <= subwords <= 50_000, f"--subwords must be from 0 to 50000, not {subwords}")
    characters = sorted(set(text))
    word_counts = Counter(compile_word_pattern(characters).findall(gpt.split_text(text)[0][:1_000_000]))
    merged: list[str] = []
    for round_number in range(1, ROUNDS + 3):  # the last two rounds only replace tokens that longer ones made rare
        vocabulary = {*characters, *merged}
        token_counts: Counter[str] = Counter()
        pair_counts: Counter[str] = Counter()
        for word, count in word_counts.items():
            tokens = split_word(word, vocabulary)
            for token in tokens:
                token_counts[token] += count
            for left, right in pairwise(tokens):
                pair_counts[left + right] += count
        merged = [token for token in merged if token_counts[token] >= MIN_COUNT]
        target_size = subwords * min(round_number, ROUNDS) // ROUNDS
        merged += [pair for pair, count in pair_counts.most_common(target_size - len(merged)) if count >= MIN_COUNT]
    return characters + merged


class BPETokenizer(gpt.Tokenizer):
    """Its vocabulary holds the characters, and then the subwords."""

    def __init__(self, source: str | list[str], subwords: int = SUBWORDS) -> None:  # a text, or a saved vocabulary
        super().__init__(learn_vocabulary(source, subwords) if isinstance(source, str) else source)
        self.characters = gpt.Tokenizer([token for token in self.vocabulary if len(token) == 1])

        # Where no token joins a mark to a letter, marks count as punctuation, as they do in released checkpoints.
        self.word_pattern = compile_word_pattern("")
        if not all(map(self.word_pattern.fullmatch, self.vocabulary)):
            self.word_pattern = compile_word_pattern(self.characters.vocabulary)

    def encode(self, text: str) -> Tensor:
        @lru_cache(200_000)  # most words have occurred before
        def encode_word(word: str) -> array:
            return array("i", [self.token_to_id[token] for token in split_word(word, self.token_to_id)])

        text = gpt.normalize(text)
        if not set(text) <= set(self.characters.vocabulary):  # substitutes variants, and names any unknown character
            text = self.characters.decode(self.characters.encode(text).tolist())
        ids = array("i")
        for match in self.word_pattern.finditer(text):
            ids += encode_word(match[0])
        return torch.frombuffer(ids, dtype=torch.int32) if ids else torch.empty(0, dtype=torch.int32)


def build(config: gpt.Config, vocabulary: list[str]) -> LanguageModel:
    tokenizer_class = BPETokenizer if max(map(len, vocabulary)) > 1 else gpt.Tokenizer
    return LanguageModel(gpt.GPT(config, len(vocabulary)), tokenizer_class(vocabulary))


def restore(checkpoint: dict) -> LanguageModel:
    return build(gpt.Config(**checkpoint["config"]), checkpoint["vocabulary"]).load_weights(checkpoint)


def load(name: str | Path, device: str = "cpu") -> LanguageModel:
    """Load a checkpoint of subwords or of characters."""
    return restore(gpt.read_checkpoint(name)).move_to(device)


def configure(text: str, compression: float, **flags: Any) -> gpt.Config:
    """A step reads several times more text, so `fast` needs fewer steps, fewer layers, and more decay in each step."""
    config = gpt.configure(text, **flags)
    if config.preset != "fast" or compression < MIN_COMPRESSION:
        return config
    steps = flags.get("steps", round(0.9 * config.steps / compression))
    scaled: dict = dict(n_layer=2, eps=1e-6, lr=config.lr * 1.6, steps=steps, eval_every=min(math.ceil(steps / 2), 500))
    scaled["weight_decay"] = round(0.6 * config.weight_decay * compression, 2)
    return replace(config, **scaled | flags)


def choose_vocabulary(text: str, subwords: int | None) -> tuple[list[str], float]:
    """Return the vocabulary, and its compression in characters per token."""
    tokenizer = BPETokenizer(text, SUBWORDS if subwords is None else subwords)
    sample = text[:100_000]
    compression = len(sample) / max(1, len(tokenizer.encode(sample)))
    if subwords is None and compression < MIN_COMPRESSION:
        gpt.print_status("this text has too little to merge: training on characters")
        return tokenizer.characters.vocabulary, 1
    return tokenizer.vocabulary, compression


def run_train(load: Callable, build: Callable, configure: Callable, subwords: int | None, **flags: Any) -> None:
    """Start or resume a run on subwords. A kind of model supplies the first three arguments."""
    text, config = gpt.read_inputs(**flags)
    if config.resume:
        gpt.require(subwords is None, "--resume cannot change --subwords")
        loaded = load(Path(config.out, "last.pt"))
        loaded.model.config = config
    else:
        vocabulary, compression = choose_vocabulary(text, subwords)
        gpt.require(len(text) > 2 * compression * config.block_size, "the text is too short for this --block-size")
        loaded = build(configure(text, compression, **flags | {"data": config.data}), vocabulary)

    gpt.train(loaded.model, loaded.tokenizer, text)
    gpt.print_status(loaded.generate([""], [gpt.Sampling(100)])[0])
    gpt.print_status(f"Next: sample --checkpoint {config.out}")


def add_train_command(subcommands: Any, load: Callable, build: Callable, configure: Callable) -> None:
    run = partial(run_train, load, build, configure)
    command = commands.add_core_command(subcommands, "train", "train a model from scratch", run)
    command.add_argument("--subwords", type=int, help=f"the most tokens to add to the characters [{SUBWORDS}]")


def run_comparison(data: Path, encoding: str, steps: int, subwords: int) -> None:
    text = gpt.read_text(data, encoding)
    for name, tokenizer in {"characters": gpt.Tokenizer(text), "subwords": BPETokenizer(text, subwords)}.items():
        model = common.build_model(text, tokenizer, steps)
        loss = gpt.train(model, tokenizer, text)[-1]["val_loss"]
        print(f"{name}: {loss:.3f} nats a character, {len(text) / len(tokenizer.encode(text)):.2f} characters a token")
        print(gpt.generate(model, tokenizer, [""], gpt.Sampling(max_new_tokens=80, seed=1))[0])


def main() -> None:
    parser, subcommands = commands.build_parser(__doc__, load, serve.CHECKPOINT)
    add_train_command(subcommands, load, build, configure)
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        parser = common.build_comparison_parser(__doc__, run_comparison)
        parser.add_argument("--subwords", type=int, default=SUBWORDS, help="the most tokens to add to the characters")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
