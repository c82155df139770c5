"""Subword tokens: byte-pair encoding (BPE) merges frequent pairs, so that each step learns from more text.

python examples/bpe.py train --out out-bpe      # takes the flags of gpt.py train, and --subwords
python examples/bpe.py sample --checkpoint out-bpe --prompt "Romeo"
python examples/bpe.py serve --checkpoint out-bpe
python examples/bpe.py                          # trains on characters and on subwords, and compares them
"""

import math
import random
import re
import sys
from array import array
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
import gpt
import serve

WORD = re.compile(r" ?\w{1,15}| ?[^\w\s]{1,8}\n{0,2}|\s{1,16}")  # no token crosses from one of these to the next
MAX_TOKEN_LENGTH = 16
SUBWORDS = 1500
MIN_COUNT = 40  # a rarer token could not be learned well, so a short text gets a small vocabulary
MIN_COMPRESSION = 1.5  # below this, as in Chinese, a larger vocabulary costs more than it gains
ROUNDS = 8


def split_word(word: str, vocabulary: Container[str]) -> list[str]:
    """Take the longest token that starts the word, again and again."""
    tokens = []
    while word:
        token = word
        while token not in vocabulary:
            token = token[:-1]
        tokens.append(token)
        word = word[len(token) :]
    return tokens


def learn_vocabulary(text: str, subwords: int) -> list[str]:
    """Start from characters, not bytes, so no token splits one. Each round adds the most frequent adjacent pairs."""
    characters = sorted(set(text))
    training_text = text[: min(len(text) * 9 // 10, 1_000_000)]
    word_counts = Counter(WORD.findall(training_text))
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
        gpt.require(0 <= subwords <= 50_000, f"--subwords must be from 0 to 50000, not {subwords}")
        self.vocabulary = learn_vocabulary(source, subwords) if isinstance(source, str) else source
        self.token_to_id = {token: index for index, token in enumerate(self.vocabulary)}
        self.characters = gpt.Tokenizer([token for token in self.vocabulary if len(token) == 1])

    def encode(self, text: str) -> Tensor:
        @lru_cache(200_000)  # most words have occurred before
        def encode_word(word: str) -> array:
            return array("i", [self.token_to_id[token] for token in split_word(word, self.token_to_id)])

        text = gpt.normalize(text)
        if not set(text) <= self.token_to_id.keys():  # substitutes variants, and names any other unknown character
            text = self.characters.decode(self.characters.encode(text).tolist())
        ids = array("i")
        for match in WORD.finditer(text):
            ids += encode_word(match[0])
        return torch.frombuffer(ids, dtype=torch.int32) if ids else torch.empty(0, dtype=torch.int32)


@torch.inference_mode()
def heal_prompt(model: gpt.GPT, tokenizer: gpt.Tokenizer, ids: list[int], sampling: gpt.Sampling) -> str:
    """Token healing. A prompt can end inside a token: in training, "What is " was always followed by a token that took
    the space with it, such as " the". So sample among all the ways to tokenize the prompt's end, and return the text
    by which the sampled way extends the prompt, which may be none."""
    window = [0, *ids][-model.config.block_size - 1 :]
    logits = model(torch.tensor([window[:-1]], device=model.tokens.weight.device))[0, -MAX_TOKEN_LENGTH:]
    suffix_ids = window[-len(logits) :]  # logits[i] predicts suffix_ids[i]
    extensions = []
    scores = []
    prefix_score = 0.0  # the log probability of the prompt's own tokens before this position
    for position, log_probs in enumerate(logits.log_softmax(-1).cpu()):
        suffix = tokenizer.decode(suffix_ids[position:])
        for index, token in enumerate(tokenizer.vocabulary):
            if token.startswith(suffix) and token != suffix:
                extensions.append(token.removeprefix(suffix))
                scores.append(prefix_score + log_probs[index].item())
        prefix_score += log_probs[suffix_ids[position]].item()
    rng = random.Random(None if sampling.seed is None else f"healing {sampling.seed}")
    choice = gpt.sample_token(torch.tensor([prefix_score, *scores]), sampling, rng)
    return ["", *extensions][choice]


def stream_healed(
    model: gpt.GPT, tokenizer: gpt.Tokenizer, prompts: list[str], settings: list[gpt.Sampling]
) -> Iterator[dict[int, str]]:
    """Like gpt.stream, with token healing. An extension counts as one of max_new_tokens."""
    prompts = prompts.copy()
    settings = settings.copy()
    for row, sampling in enumerate(settings):
        ids = tokenizer.encode(prompts[row]).tolist()
        if ids and sampling.max_new_tokens:
            extension = heal_prompt(model, tokenizer, ids, sampling)
            prompts[row] += extension
            settings[row] = replace(sampling, max_new_tokens=sampling.max_new_tokens - bool(extension))
            if sampling.is_finished([extension]):
                settings[row] = gpt.Sampling(0)
            yield {row: extension} if extension else {}
    yield from gpt.stream(model, tokenizer, prompts, settings)


def configure(text: str, compression: float, **flags: Any) -> gpt.Config:
    """A step reads several times more text, so `fast` needs fewer steps, fewer layers, and more decay in each step."""
    config = gpt.configure(text, **flags)
    gpt.require(len(text) > 2 * compression * config.block_size, "the text is too short for this --block-size")
    if config.preset != "fast" or compression < MIN_COMPRESSION:
        return config
    steps = flags.get("steps", round(0.9 * config.steps / compression))
    scaled: dict = dict(n_layer=2, eps=1e-6, lr=config.lr * 1.6, steps=steps, eval_every=min(math.ceil(steps / 2), 500))
    scaled["weight_decay"] = round(0.6 * config.weight_decay * compression, 2)
    return replace(config, **scaled | flags)


def load(path: str | Path, device: str = "cpu") -> tuple[gpt.GPT, BPETokenizer]:
    checkpoint = gpt.read_checkpoint(path)
    model = gpt.GPT(gpt.Config(**checkpoint["config"]), len(checkpoint["vocabulary"]))
    model.load_state_dict(checkpoint["weights"])
    return model.to(gpt.get_device(device)).eval(), BPETokenizer(checkpoint["vocabulary"])


def load_source(checkpoint: str, device: str = "auto") -> partial:
    return partial(stream_healed, *load(checkpoint, device))


def run_sample(checkpoint: str, device: str, **flags: Any) -> None:
    gpt.print_samples(load_source(checkpoint, device), **flags)


def run_train(subwords: int | None, **flags: Any) -> None:
    text, config = gpt.read_inputs(**flags)
    if config.resume:
        gpt.require(subwords is None, "--resume cannot change --subwords")
        tokenizer = load(Path(config.out, "last.pt"))[1]
    else:
        tokenizer = BPETokenizer(text, SUBWORDS if subwords is None else subwords)
        sample = text[:100_000]
        compression = len(sample) / max(1, len(tokenizer.encode(sample)))  # characters per token
        if subwords is None and compression < MIN_COMPRESSION:
            gpt.print_status("this text has too little to merge: training on characters")
            return gpt.run_train(**flags)
        config = configure(text, compression, **flags | {"data": config.data})
    gpt.train(gpt.GPT(config, len(tokenizer.vocabulary)), tokenizer, text)


def run_comparison(data: Path, encoding: str, steps: int, subwords: int) -> None:
    text = gpt.read_text(data, encoding)
    for name, tokenizer in {"characters": gpt.Tokenizer(text), "subwords": BPETokenizer(text, subwords)}.items():
        model = common.build_model(text, tokenizer, steps)
        loss = gpt.train(model, tokenizer, text)[-1]["val_loss"]
        print(f"{name}: {loss:.3f} nats a character, {len(text) / len(tokenizer.encode(text)):.2f} characters a token")
        print(gpt.generate(model, tokenizer, [""], gpt.Sampling(max_new_tokens=80, seed=1))[0])


def main() -> None:
    parser, commands = gpt.build_parser()
    commands.choices["train"].add_argument("--subwords", type=int, help=f"the most tokens to add ({SUBWORDS})")
    commands.choices["train"].set_defaults(run=run_train)
    commands.choices["sample"].set_defaults(run=run_sample)
    serve.add_flags(commands.add_parser("serve"), partial(serve.run_server, load=load_source))
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        parser = common.build_comparison_parser(__doc__, run_comparison)
        parser.add_argument("--subwords", type=int, default=SUBWORDS, help="the most tokens to add to the characters")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
