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
from itertools import batched
from pathlib import Path
from typing import Any

import common
import gpt


class BatchProcessor:
    """Generates results into output_directory, and logs the outcome for each prompt."""

    def __init__(self, checkpoint: Path, output_directory: Path, sampling: gpt.Sampling, stops: list[str]) -> None:
        self.model, self.tokenizer = gpt.load(checkpoint, "auto")
        self.output_directory = output_directory
        self.sampling = sampling
        self.stops = stops
        self.counts: Counter[str] = Counter()
        self.settings_hash = hashlib.sha256(repr([sampling, stops]).replace(", stop=''", "").encode())
        self.settings_hash.update((checkpoint / "best.pt" if checkpoint.is_dir() else checkpoint).read_bytes())
        self.log_path = output_directory / "log.jsonl"
        self.fingerprints = {}  # of the results that earlier runs wrote
        for line in self.log_path.read_text().splitlines() if self.log_path.exists() else []:
            with suppress(json.JSONDecodeError):  # a crash can leave a partial line
                entry = json.loads(line)
                if entry.get("status") == "ok":
                    self.fingerprints[entry["file"]] = entry.get("fingerprint")

    def compute_fingerprint(self, prompt: str) -> str:
        """Hash all that a result depends on: the checkpoint, the flags and the prompt."""
        return hashlib.sha256(self.settings_hash.digest() + prompt.encode()).hexdigest()[:32]

    def log_outcome(self, path: Path, tries: int, status: str, **details: str) -> None:
        with open(self.log_path, "a", encoding="utf-8") as log:
            print(json.dumps({"file": path.name, "tries": tries, "status": status} | details), file=log)
        self.counts[status] += 1

    def read_pending_prompts(self, paths: Iterator[Path], encoding: str) -> Iterator[tuple[Path, str]]:
        for path in paths:
            result = self.output_directory / path.name
            try:
                gpt.require(path.name in self.fingerprints or not result.exists(), f"{result} is not in log.jsonl")
                prompt = gpt.read_text(path, encoding)
                self.tokenizer.encode(prompt)
            except (OSError, ValueError) as error:
                self.log_outcome(path, 1, "failed", error=str(error))
                continue
            if result.is_file() and self.fingerprints[path.name] == self.compute_fingerprint(prompt):
                self.counts["skipped"] += 1
            else:
                yield path, prompt

    def generate_texts(self, prompts: list[str]) -> list[str]:
        filters = [common.StopFilter(self.stops) for _ in prompts]
        texts = prompts.copy()
        for output in gpt.stream(self.model, self.tokenizer, prompts, [self.sampling] * len(prompts)):
            for row, token in output.items():
                texts[row] += filters[row].feed(token)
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
                self.log_outcome(path, tries, "ok", fingerprint=self.compute_fingerprint(prompt))


def run_batch(
    input_dir: Path, output_dir: Path, checkpoint: Path, encoding: str, batch_size: int, stop: list[str], **flags: Any
) -> None:
    gpt.require(batch_size >= 1, f"--batch-size must be 1 or more, not {batch_size}")
    gpt.require(all(stop), "--stop must not be empty")
    gpt.require(not (output_dir.exists() and output_dir.samefile(input_dir)), "--output-dir must not be --input-dir")
    stops = [text.replace("\\n", "\n") for text in stop]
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
    parser.add_argument("--checkpoint", type=Path, default="out/best.pt")
    parser.add_argument("--encoding", default="utf-8", help="of the prompts")
    parser.add_argument("--batch-size", type=int, default=64)
    gpt.add_flags(parser, gpt.Sampling())
    parser.add_argument("--stop", action="append", default=[], help=r"end before this text; \n is a newline")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
