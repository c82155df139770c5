"""Score any kind of model on a text of any length, per character, so that the kinds compare.

    python examples/evaluate.py --checkpoint out --data held-out.txt [--json]
    python examples/evaluate.py --checkpoint out --data test.jsonl --template '{question} = {answer}'

The text is read in consecutive windows, as in training's validation. Every token is predicted once: the first from
the token that starts an empty prompt. A character outside the vocabulary has no probability, so it is left out of the
text, counted and reported.

With --template, it generates the last field of each record from what precedes it, and counts the exact matches.
"""

import json
import math
from collections import Counter
from itertools import batched
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import gpt
import models
import readers
import records
from language_model import LanguageModel

BATCH_TOKENS = 1024
LOGIT_ROWS = 128
BATCH_PROMPTS = 64
REPORTED_ERRORS = 5


def compute_batch_loss(model: gpt.GPT, batch: Tensor) -> float:
    """gpt.compute_loss as a sum. It makes the logits in pieces, which is faster than allocating hundreds of MB."""
    vectors = []

    def take_vectors(norm: object, inputs: tuple, output: Tensor) -> Tensor:
        vectors.extend(output.flatten(0, 1).split(LOGIT_ROWS))
        return output[:, :0]  # so that the model computes no logits itself

    with model.norm.register_forward_hook(take_vectors):
        model(batch[:, :-1])
    pieces = zip(vectors, batch[:, 1:].flatten().long().split(LOGIT_ROWS), strict=True)
    return sum(F.cross_entropy(F.linear(x, model.tokens.weight), ids, reduction="sum").item() for x, ids in pieces)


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
    return sum(compute_batch_loss(loaded.model, batch.to(device)) for batch in batches)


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


def score_answers(loaded: LanguageModel, pairs: list[tuple[str, str]], stop: str) -> dict:
    """An answer is right only if it is exact and the record ends there. An unreadable prompt counts as wrong."""
    # Prompts of similar length share a batch, since it reads what lies past its shortest prompt a token at a time.
    known_prompts = {prompt for prompt, _ in pairs if not loaded.find_unknown_characters(stop + prompt)}
    longest = max(len((answer + stop).encode()) for _, answer in pairs)
    outputs: dict[str, str] = {}
    for prompts in batched(sorted(sorted(known_prompts), key=len), BATCH_PROMPTS, strict=False):
        settings = [gpt.Sampling(2 * longest, temperature=0, stop=stop)] * len(prompts)
        texts = loaded.generate([stop + prompt for prompt in prompts], settings)
        outputs |= {prompt: text.removesuffix(stop) for prompt, text in zip(prompts, texts, strict=True)}

    results = [dict(prompt=prompt, expected=answer, generated=outputs.get(prompt)) for prompt, answer in pairs]
    errors = [result for result in results if result["generated"] != result["expected"]]
    report = dict(accuracy=1 - len(errors) / len(pairs), records=len(pairs))
    unreadable_count = sum(result["generated"] is None for result in results)
    return report | dict(unreadable_prompts=unreadable_count, errors=errors[:REPORTED_ERRORS])


def read_pairs(data: Path, encoding: str, template: records.Template) -> list[tuple[str, str]]:
    reader = readers.Reader(encoding)
    pairs = reader.read_records(data, reader.read_text(data), template.names, template.split)
    gpt.require(pairs, f"{data} holds no records")

    # prepare.py removes the newlines around a record.
    return [(gpt.normalize(prompt).lstrip("\n"), gpt.normalize(answer).rstrip("\n")) for prompt, answer in pairs]


def print_report(report: dict) -> None:
    for name, value in report.items():
        if isinstance(value, int | float):
            print(name, round(value, 4))
    if unknown := report.get("unknown"):
        print("most frequent unknown:", *(f"{character!r} x {unknown[character]}" for character in list(unknown)[:10]))
    for error in report.get("errors", []):
        print("{prompt!r}: expected {expected!r}, generated {generated!r}".format(**error))


def run_evaluate(
    checkpoint: str, data: Path, encoding: str, device: str, as_json: bool, template: str, stop: str
) -> None:
    loaded = models.load(checkpoint, device)
    if template:
        pairs = read_pairs(data, encoding, records.Template.parse(template))
        stop = stop or records.read_terminator(checkpoint) or records.choose_terminator(list(map("".join, pairs)))
        report = score_answers(loaded, pairs, stop)
    else:
        report = score_text(loaded, gpt.read_text(data, encoding))

    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)


def main() -> None:
    parser = common.build_parser(__doc__, run_evaluate)
    common.add_model_flag(parser)
    common.add_data_flags(parser, required=True)
    parser.add_argument("--template", help="score the last field of each record, as in '{question} = {answer}'")
    parser.add_argument("--stop", type=records.unescape, help="what ends a record [what ends the training text]")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
