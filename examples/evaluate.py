"""Score a model on a text of any length.

    python examples/evaluate.py --checkpoint out --data held-out.txt [--json]

The text is read in consecutive windows, as in training's validation. Every character is predicted once: the first from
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


@torch.inference_mode()
def compute_total_loss(model: gpt.GPT, ids: Tensor) -> float:
    """Return the sum of -ln(probability) over all of ids."""
    T = model.config.block_size
    ids = ids.to(model.tokens.weight.device)
    batches = [torch.cat([ids.new_zeros(1), ids[:1]])[None]]  # (1, 2): token 0, and then the first character
    if len(ids) > T:
        batches += ids.unfold(0, T + 1, T).split(max(1, 2048 // T))
    remainder = (len(ids) - 1) % T
    if remainder:
        batches.append(ids[None, -remainder - 1 :])
    return sum(gpt.compute_loss(model, batch).item() * batch[:, 1:].numel() for batch in batches)


def run_evaluate(checkpoint: str, data: Path, encoding: str, device: str, as_json: bool) -> None:
    model, tokenizer = gpt.load(checkpoint, device)
    text = gpt.read_text(data, encoding)
    unknown_set = set(text) - tokenizer.token_to_id.keys()
    unknown = Counter(filter(unknown_set.__contains__, text)) if unknown_set else Counter()
    ids = tokenizer.encode(text.translate(dict.fromkeys(map(ord, unknown))))
    gpt.require(len(ids), f"{data} has no character that the model knows")
    nats = compute_total_loss(model, ids) / len(ids)
    report = {
        "nats_per_char": nats,
        "bits_per_char": nats / math.log(2),
        "perplexity": math.exp(nats),
        "scored_characters": len(ids),
        "unknown_characters": unknown.total(),
    }
    if as_json:
        print(json.dumps(report | {"unknown": dict(unknown.most_common())}))
        return
    for name, value in report.items():
        print(name, round(value, 4))
    if unknown:
        print("most frequent unknown:", *(f"{character!r} x {count}" for character, count in unknown.most_common(10)))


def main() -> None:
    parser = common.build_parser(__doc__, run_evaluate)
    parser.add_argument("--checkpoint", default="out/best.pt", help="a file, or a run's directory")
    common.add_data_flags(parser, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
