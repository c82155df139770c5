"""From tokens to text, for tokens of any length: token healing, partial characters, end tokens and stop strings."""

import codecs
import operator
import random
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

import gpt

HEALED_TOKEN_COUNT = 16  # how far back from a prompt's end a healed token may start
TOKEN_BOUNDARY = "\uffff"  # a noncharacter. In a prompt for a pretrained model, no token crosses it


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


class Predictor(nn.Module):
    """Stands for a model in gpt.stream, and computes only the logits that sampling reads."""

    def __init__(self, model: gpt.GPT, vocab_size: int) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        self.tokens = model.tokens
        self.vocab_size = vocab_size

    def forward(self, ids: Tensor, cache: dict | None = None, position_count: int = 1) -> Tensor:
        # With 50,000 tokens, the logits of a whole prompt would take gigabytes, so only the last positions go on to
        # the output layer. An embedding table can be padded with rows that are no token.
        with self.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -position_count:]):
            return self.model(ids, cache)[..., : self.vocab_size]


@lru_cache(1)
def sort_vocabulary(tokenizer: Any) -> list[tuple[str, int]]:
    """Leave out the tokens that cannot be appended to a prompt as text, such as part of a character."""
    excluded_ids = getattr(tokenizer, "non_text_ids", ())
    return sorted((token, index) for index, token in enumerate(tokenizer.vocabulary) if index not in excluded_ids)


def find_extensions(tokenizer: gpt.Tokenizer, prefix: str) -> dict[int, str]:
    """Return the id and the rest of each token that starts with prefix and is longer. Sorted, they are adjacent."""
    tokens = sort_vocabulary(tokenizer)
    start = bisect_right(tokens, (prefix, len(tokenizer.vocabulary)))
    end = bisect_right(tokens, (prefix + "\U0010ffff",))
    return {index: token.removeprefix(prefix) for token, index in tokens[start:end]}


def find_candidates(tokenizer: Any, ids: list[int]) -> list[dict[int, str]]:
    """For each of the last tokens, return the longer ones that could replace it and all that follows it."""
    starts = range(max(0, len(ids) - HEALED_TOKEN_COUNT), len(ids))
    candidates = (find_extensions(tokenizer, tokenizer.decode(ids[start:])) for start in starts)
    return list(dropwhile(operator.not_, candidates))  # the tokens before the first are common to every way


def sample_extension(
    logits: Tensor, own_ids: list[int], candidates: list[dict[int, str]], sampling: gpt.Sampling
) -> str:
    """logits[i] predicts own_ids[i], which candidates[i] could replace."""
    extensions: list[str] = []
    scores = []
    prefix_score = 0.0  # the log probability of the prompt's own tokens before this position
    for log_probs, own_id, rests in zip(logits.log_softmax(-1).cpu(), own_ids, candidates, strict=True):
        extensions += rests.values()
        scores += [prefix_score + score for score in log_probs[list(rests)].tolist()]
        prefix_score += log_probs[own_id].item()

    rng = random.Random(None if sampling.seed is None else f"healing {sampling.seed}")
    return ["", *extensions][gpt.sample_token(torch.tensor([prefix_score, *scores]), sampling, rng)]


@torch.inference_mode()
def heal_prompts(
    predictor: Predictor, tokenizer: Any, prompts: list[str], settings: list[gpt.Sampling]
) -> dict[int, str]:
    """Token healing. A prompt can end inside a token: in training, "What is " was always followed by a token that took
    the space with it, such as " the". So sample among all the ways to tokenize each prompt's end, and return the text
    by which the sampled way extends it, for the rows that have any."""
    # Prompts of one length share a pass of the model.
    start_ids = tokenizer.encode("").tolist() or [0]
    groups: dict[int, list] = {}
    for row, prompt in enumerate(prompts):
        if prompt and settings[row].max_new_tokens and not prompt.endswith(TOKEN_BOUNDARY):
            window = [*start_ids, *tokenizer.encode(prompt).tolist()][-predictor.config.block_size - 1 :]
            if candidates := find_candidates(tokenizer, window[1:]):
                groups.setdefault(len(window), []).append((row, window, candidates))

    extensions = {}
    for group in groups.values():
        ids = torch.tensor([window[:-1] for _, window, _ in group], device=predictor.tokens.weight.device)
        group_logits = predictor(ids, None, max(len(candidates) for _, _, candidates in group))
        for (row, window, candidates), logits in zip(group, group_logits, strict=True):
            count = len(candidates)
            extensions[row] = sample_extension(logits[-count:], window[-count:], candidates, settings[row])
    return {row: extension for row, extension in extensions.items() if extension}


class RowDecoder:
    """Turns one row's tokens into pieces of text, and notices the row's end."""

    def __init__(self, tokenizer: Any, stop: str = "") -> None:
        self.end_tokens = getattr(tokenizer, "end_tokens", ())
        self.is_byte_level = getattr(tokenizer, "is_byte_level", False)
        self.utf8_decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self.stop = stop
        self.text = ""
        self.is_finished = False

    def decode(self, token: str) -> str | None:
        """A character appears once all its bytes have. An end token gives None, and nothing follows a stop string."""
        if token in self.end_tokens:
            self.is_finished = True
            return None

        start = len(self.text)
        self.text += self.utf8_decoder.decode(token.encode("latin-1")) if self.is_byte_level else token
        if self.stop and self.stop in self.text:
            self.is_finished = True
            self.text = self.text.partition(self.stop)[0] + self.stop
        return self.text[start:]


def stream_text(
    predictor: Any, tokenizer: Any, prompts: list[str], settings: list[gpt.Sampling]
) -> Iterator[dict[int, str | None]]:
    """Like gpt.stream, with token healing. A row that ends before its max_new_tokens yields None."""
    decoders = [RowDecoder(tokenizer, sampling.stop) for sampling in settings]
    settings = [replace(sampling, stop="") for sampling in settings]

    def decode_output(output: dict[int, str]) -> Iterator[dict[int, str | None]]:
        yield {row: decoders[row].decode(token) for row, token in output.items()}
        finished_rows = [row for row in output if decoders[row].is_finished]
        for row in finished_rows:
            settings[row] = gpt.Sampling(0)  # gpt.stream then drops the row from its batch
        if finished_rows:
            yield dict.fromkeys(finished_rows)

    # An extension counts as one of max_new_tokens.
    if extensions := heal_prompts(predictor, tokenizer, prompts, settings):
        for row in extensions:
            settings[row] = replace(settings[row], max_new_tokens=settings[row].max_new_tokens - 1)
        yield from decode_output(extensions)
        prompts = [prompt + decoder.text for prompt, decoder in zip(prompts, decoders, strict=True)]

    for output in gpt.stream(predictor, tokenizer, prompts, settings):
        yield from decode_output(output)
