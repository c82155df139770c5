"""Continue every *.txt prompt in a directory, many at a time. A second run does only what is missing or outdated.

    python examples/batch.py --input-dir prompts --output-dir results --max-new-tokens 200 --stop '\\n\\n'

Each result (the prompt and its continuation) gets the prompt's file name, and a line in log.jsonl.
"""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import common
import decoding
import gpt
import models
import records


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class BatchProcessor:
    """Generates results into output_directory, and logs the outcome for each prompt."""

    def __init__(self, checkpoint: str, output_directory: Path, sampling: gpt.Sampling, stops: list[str]) -> None:
        self.loaded = models.load(checkpoint, "auto")
        self.output_directory = output_directory
        self.sampling = sampling
        self.stops = stops
        self.counts: Counter[str] = Counter()

        # The unused `stop` field is left out, so that existing results stay current. A model without a checkpoint file
        # is identified by its weights.
        self.settings_hash = hashlib.sha256(repr([sampling, stops]).replace(", stop=''", "").encode())
        path = Path(checkpoint, "best.pt") if os.path.isdir(checkpoint) else Path(checkpoint)
        weights = (weight.cpu().numpy().data for weight in self.loaded.model.state_dict().values())
        for content in [path.read_bytes()] if path.is_file() else weights:
            self.settings_hash.update(content)

        self.log_path = output_directory / "log.jsonl"
        self.entries = {}  # of the results that earlier runs wrote
        for line in self.log_path.read_text().splitlines() if self.log_path.exists() else []:
            with suppress(json.JSONDecodeError):  # a crash can leave a partial line
                entry = json.loads(line)
                if entry.get("status") == "ok":
                    self.entries[entry["file"]] = entry

    def compute_fingerprint(self, prompt: str) -> str:
        """Hash all that a result depends on: the checkpoint, the flags and the prompt."""
        return hash_bytes(self.settings_hash.digest() + prompt.encode())

    def log_outcome(self, path: Path, tries: int, status: str, **details: str) -> None:
        with open(self.log_path, "a", encoding="utf-8") as log:
            print(json.dumps({"file": path.name, "tries": tries, "status": status} | details), file=log)
        self.counts[status] += 1

    def is_pending(self, result: Path, prompt: str) -> bool:
        """Is the result missing or outdated? Raise if replacing it would lose text that this script did not write."""
        if not result.exists():
            return True
        entry = self.entries.get(result.name, {})
        if entry.get("fingerprint") == self.compute_fingerprint(prompt):
            return False
        is_unchanged = entry.get("result_hash") == hash_bytes(result.read_bytes())
        gpt.require(is_unchanged, f"{result} is not as log.jsonl recorded it, and is kept: move it to get a new one")
        return True

    def read_pending_prompts(self, paths: Iterator[Path], encoding: str) -> Iterator[tuple[Path, str]]:
        for path in paths:
            try:
                prompt = gpt.read_text(path, encoding)
                self.loaded.tokenizer.encode(prompt)
                if self.is_pending(self.output_directory / path.name, prompt):
                    yield path, prompt
                else:
                    self.counts["skipped"] += 1
            except (OSError, ValueError) as error:
                self.log_outcome(path, 1, "failed", error=str(error))

    def generate_texts(self, prompts: list[str]) -> list[str]:
        # A row leaves the batch at the first of the stop strings, and the filter cuts at any of them.
        sampling = replace(self.sampling, stop=self.stops[0] if self.stops else "")
        filters = [decoding.StopFilter(self.stops) for _ in prompts]
        texts = prompts.copy()
        for output in self.loaded.stream(prompts, [sampling] * len(prompts)):
            for row, token in output.items():
                texts[row] += filters[row].feed(token or "")
            if all(stop_filter.stopped for stop_filter in filters):
                break
        return [text + stop_filter.pending for text, stop_filter in zip(texts, filters, strict=True)]

    def write_results(self, prompts: dict[Path, str], tries: int = 1) -> None:
        try:
            texts = self.generate_texts(list(prompts.values()))
        except (RuntimeError, FloatingPointError) as error:  # such as out of memory: retry each prompt alone
            for path, prompt in prompts.items():
                if tries == 1:
                    self.write_results({path: prompt}, tries=2)
                else:
                    self.log_outcome(path, tries, "failed", error=str(error))
            return
        for (path, prompt), text in zip(prompts.items(), texts, strict=True):
            try:
                gpt.write_atomically(self.output_directory / path.name, text.encode())
            except OSError as error:
                self.log_outcome(path, tries, "failed", error=str(error))
            else:
                fingerprint = self.compute_fingerprint(prompt)
                self.log_outcome(path, tries, "ok", fingerprint=fingerprint, result_hash=hash_bytes(text.encode()))


def run_batch(
    input_dir: Path, output_dir: Path, checkpoint: str, encoding: str, batch_size: int, stop: list[str], **flags: Any
) -> None:
    gpt.require(batch_size >= 1, f"--batch-size must be 1 or more, not {batch_size}")
    gpt.require(all(stop), "--stop must not be empty")
    gpt.require(not (output_dir.exists() and output_dir.samefile(input_dir)), "--output-dir must not be --input-dir")
    stops = list(map(records.unescape, stop))
    processor = BatchProcessor(checkpoint, output_dir, gpt.Sampling(**flags), stops)
    with os.scandir(input_dir) as entries:
        output_dir.mkdir(parents=True, exist_ok=True)
        paths = (Path(entry) for entry in entries if entry.name.lower().endswith(".txt"))
        for batch in batched(processor.read_pending_prompts(paths, encoding), batch_size, strict=False):
            processor.write_results(dict(batch))
    counts = processor.counts
    print(f"{counts['ok']} written, {counts['failed']} failed, {counts['skipped']} skipped as current", file=sys.stderr)
    gpt.require(not counts["failed"], f"some prompts failed: see {processor.log_path}")


def main() -> None:
    parser = common.build_parser(__doc__, run_batch)
    parser.add_argument("--input-dir", type=Path, required=True)
    parser.add_argument("--output-dir", type=Path, required=True)
    common.add_model_flag(parser)
    parser.add_argument("--encoding", default="utf-8", help="of the prompts")
    parser.add_argument("--batch-size", type=int, default=64)
    gpt.add_flags(parser, gpt.Sampling())
    parser.add_argument("--stop", action="append", default=[], help=r"end before this text; \n is a newline")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
