"""Score any kind of model on a text of any length, per character, so that the kinds compare.

    python examples/evaluate.py --checkpoint out --data held-out.txt [--json]

The text is read in consecutive windows, as in training's validation. Every token is predicted once: the first from
the token that starts an empty prompt. A character outside the vocabulary has no probability, so it is left out of the
text, counted and reported.
"""

import json
import math
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

import common
import gpt
import models
from language_model import LanguageModel

BATCH_TOKENS = 2048


@torch.inference_mode()
def compute_total_loss(loaded: LanguageModel, ids: Tensor) -> float:
    """Return the sum of -ln(probability) over all of ids."""
    T = loaded.get_window_size()
    batches = []
    start_ids = loaded.tokenizer.encode("").tolist() or [0]
    if not getattr(loaded.tokenizer, "start_ids", None):  # otherwise ids begin with that token already
        batches.append(torch.tensor([[*start_ids, ids[0]]]))
    if len(ids) > T:
        batches += ids.unfold(0, T + 1, T).split(max(1, BATCH_TOKENS // T))
    remainder = (len(ids) - 1) % T
    if remainder:
        batches.append(ids[None, -remainder - 1 :])

    device = loaded.model.tokens.weight.device
    return sum(gpt.compute_loss(loaded.model, batch.to(device)).item() * batch[:, 1:].numel() for batch in batches)


def score_text(loaded: LanguageModel, text: str) -> dict:
    unknown_set = loaded.find_unknown_characters(text)
    unknown = Counter(filter(unknown_set.__contains__, text)) if unknown_set else Counter()
    text = gpt.normalize(text.translate(dict.fromkeys(map(ord, unknown))))
    gpt.require(text, "the text has no character that the model knows")

    nats = compute_total_loss(loaded, loaded.tokenizer.encode(text)) / len(text)
    return {
        "nats_per_char": nats,
        "bits_per_char": nats / math.log(2),
        "perplexity": math.exp(nats),
        "scored_characters": len(text),
        "unknown_characters": unknown.total(),
        "unknown": dict(unknown.most_common()),
    }


def print_report(report: dict) -> None:
    for name, value in report.items():
        if isinstance(value, int | float):
            print(name, round(value, 4))
    if unknown := report.get("unknown"):
        print("most frequent unknown:", *(f"{character!r} x {unknown[character]}" for character in list(unknown)[:10]))


def run_evaluate(checkpoint: str, data: Path, encoding: str, device: str, as_json: bool) -> None:
    text = gpt.read_text(data, encoding)
    report = score_text(models.load(checkpoint, device), text)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)


def main() -> None:
    parser = common.build_parser(__doc__, run_evaluate)
    common.add_model_flag(parser)
    common.add_data_flags(parser, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
