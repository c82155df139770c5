"""Generate whole, distinct records: names, poems or whatever the model's text was a list of.

python examples/items.py --checkpoint out --count 100 --exclude names.txt
"""

import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import gpt
import models
import readers
import records
from language_model import LanguageModel

MAX_BATCH_SIZE = 256
MAX_FAILURES = 500  # samples in a row that give no new item


def read_exclusions(path: Path | None, encoding: str, stop: str) -> Callable[[str], bool]:
    """Return a test of whether an item is a record of that file, or whole lines of it, in any letter case."""
    if not path:
        return lambda _: False
    is_text = path.suffix.lower() not in readers.JSON_SUFFIXES + readers.CSV_SUFFIXES
    gpt.require(is_text, f"--exclude takes a text: make one of {path} with examples/prepare.py")
    text = f"\n{gpt.read_text(path, encoding).casefold()}\n"
    excluded = {part.strip() for part in text.split(stop.casefold()) + text.split("\n")}
    return lambda item: item.strip().casefold() in excluded or ("\n" in item and f"\n{item.casefold()}\n" in text)


def generate_items(loaded: LanguageModel, count: int, is_excluded: Callable, seed: int, **sampling: Any) -> Counter:
    """Print up to `count` items, and return how many samples had each outcome."""
    stop = sampling["stop"]
    hidden = gpt.CONTROLS if sys.stdout.isatty() else {}
    items: set[str] = set()
    outcomes: Counter[str] = Counter()
    failure_count = 0
    while len(items) < count and failure_count < MAX_FAILURES:
        # A prompt of one terminator puts the model at the start of a record.
        batch_size = min(MAX_BATCH_SIZE, 2 * (count - len(items)) + failure_count)
        settings = [gpt.Sampling(seed=seed + (outcomes.total() + row) * 2**64, **sampling) for row in range(batch_size)]
        for text in loaded.generate([stop] * batch_size, settings):
            item = text.removesuffix(stop).strip("\n")
            if not text.endswith(stop) or not item.strip():
                outcome = "unfinished"
            elif is_excluded(item):
                outcome = "in the excluded file"
            else:
                outcome = "repeated" if item in items else "new"
            outcomes[outcome] += 1
            failure_count = 0 if outcome == "new" else failure_count + 1
            if outcome == "new" and len(items) < count:
                items.add(item)
                print(item.translate(hidden), end=stop if stop.endswith("\n") else stop + "\n", flush=True)
    return outcomes


def run_items(checkpoint: str, device: str, count: int, exclude: Path | None, encoding: str, **flags: Any) -> None:
    gpt.require(count >= 1, f"--count must be 1 or more, not {count}")
    loaded = models.load(checkpoint, device)
    stop = records.unescape(flags.get("stop", "")) or records.read_terminator(checkpoint)
    if not stop:
        gpt.print_status("the training text is not at hand, so an item is one line: for longer ones, give --stop")
        stop = "\n"

    is_excluded = read_exclusions(exclude, encoding, stop)
    flags = dict(seed=random.getrandbits(64)) | flags | dict(stop=stop)
    outcomes = generate_items(loaded, count, is_excluded, **flags)
    shares = [f"{size / outcomes.total():.0%} {outcome}" for outcome, size in outcomes.most_common()]
    gpt.print_status(f"of {outcomes.total()} samples: {', '.join(shares)}")
    advice = "raise --temperature, --top-k or --max-new-tokens, or check --stop"
    gpt.require(outcomes["new"] >= count, f"found only {outcomes['new']} of {count} items: {advice}")


def main() -> None:
    parser = common.build_parser(__doc__, run_items)
    common.add_model_flag(parser)
    parser.add_argument("--count", type=int, default=10, help="how many items to print [10]")
    parser.add_argument("--exclude", type=Path, action=common.StoreOnce, help="a text whose records are not printed")
    parser.add_argument("--encoding", default="utf-8", help="that file's encoding")
    parser.add_argument("--device", default="auto")
    gpt.add_flags(parser, gpt.Sampling())
    parser.add_argument("--stop", default="", help="what ends a record; by default, what ends the training text")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
