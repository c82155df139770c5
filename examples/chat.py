"""A conversation in the terminal, for the `chat` subcommand of any kind of model."""

import io
import operator
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from torch import Tensor

import decoding
import gpt
import records
from language_model import LanguageModel

PREFILL_SPEEDUP = 10  # how many tokens one pass reads in the time of a pass over a single token, roughly


class CachingPredictor(decoding.Predictor):
    """Keeps the cache from one gpt.stream to the next, so that a turn costs time for its own tokens only."""

    def __init__(self, model: gpt.GPT, vocab_size: int) -> None:
        super().__init__(model, vocab_size)
        self.cache: dict = {}
        self.cached_ids: list[int] = []

    def count_reusable_tokens(self, ids: list[int]) -> int:
        """Keys and values can be cut back to any length, unless the cache has wrapped. Token shift's state cannot."""
        if self.config.token_shift or len(self.cached_ids) > self.config.block_size:
            return 0
        count = sum(takewhile(bool, map(operator.eq, self.cached_ids, ids)))  # the length of the common prefix

        # A used cache takes one token at a time, so while the conversation is short, reading all of it is faster.
        return count if (len(ids) - count) * PREFILL_SPEEDUP < len(ids) else 0

    def forward(self, ids: Tensor, cache: dict | None = None, position_count: int = 1) -> Tensor:
        if cache is None:
            return super().forward(ids, None, position_count)

        new_ids = ids[0].tolist()
        if not cache:
            if count := self.count_reusable_tokens(new_ids[:-1]):
                cache |= self.cache | {"length": count}
                for index in range(count, len(new_ids) - 1):
                    super().forward(ids[:, index : index + 1], cache)
                ids = ids[:, -1:]
            self.cache = cache
            self.cached_ids = []
        self.cached_ids += new_ids
        return super().forward(ids, cache)


def fit_to_context(loaded: LanguageModel, messages: list[dict], max_new_tokens: int) -> str:
    """Return the prompt, after removing the oldest turns from messages if the reply would not fit."""
    block_size = loaded.model.config.block_size
    limit = block_size - min(max_new_tokens, block_size // 2)
    first_turn = int(messages[0]["role"] == "system")
    prompt = loaded.format_chat(messages, add_reply_prompt=True)
    if len(loaded.tokenizer.encode(prompt)) > limit:
        # Removing a turn invalidates the cache, so make room for several.
        while len(messages) > first_turn + 1 and len(loaded.tokenizer.encode(prompt)) > limit * 3 // 4:
            del messages[first_turn : first_turn + 2]
            prompt = loaded.format_chat(messages, add_reply_prompt=True)
    token_count = len(loaded.tokenizer.encode(prompt))
    gpt.require(token_count <= block_size, f"this turn takes {token_count} tokens, and the context holds {block_size}")
    return prompt


def read_turns() -> Iterator[str]:
    """Yield each line that is not blank, from a terminal or a pipe."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def run_chat(load: Callable, checkpoint: str, device: str, system: str | None, stop: str = "", **flags: Any) -> None:
    sampling = gpt.Sampling(**flags)
    loaded = load(checkpoint, device)
    stops = loaded.get_chat_stops() + ([records.unescape(stop)] if stop else [])
    predictor = CachingPredictor(loaded.model, len(loaded.tokenizer.vocabulary))
    hidden = gpt.CONTROLS if sys.stdout.isatty() else {}

    history = [dict(role="system", content=system)] if system else []
    for line in read_turns():
        messages = [*history, dict(role="user", content=line)]
        try:
            prompt = fit_to_context(loaded, messages, sampling.max_new_tokens)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            gpt.print_status(f"error: {error}")  # at a terminal, the conversation goes on
            continue

        reply = ""
        stop_filter = decoding.StopFilter(stops)
        for output in decoding.stream_text(predictor, loaded.tokenizer, [prompt], [sampling]):
            piece = stop_filter.feed(output.get(0) or "")
            print(piece.translate(hidden), end="", flush=True)
            reply += piece
            if stop_filter.stopped:
                break
        print(stop_filter.pending.translate(hidden), flush=True)
        history = [*messages, dict(role="assistant", content=reply + stop_filter.pending)]
