"""Make one clean UTF-8 training text from files and directories.

    python examples/prepare.py chapters --output book.txt
    python examples/prepare.py export.jsonl --field text --shuffle --output posts.txt

Files are read in natural order, so chapter 2 precedes chapter 10. Project Gutenberg's header and license are removed.
"""

import codecs
import csv
import io
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import common
import gpt

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".txt", ".md", *JSON_SUFFIXES, *CSV_SUFFIXES)
CHINESE_DIGITS = {digit: value for digits in ("零一二三四五六七八九", "〇一两") for value, digit in enumerate(digits)}
CHINESE_UNITS = {"十": 10, "百": 100, "千": 1000}
NUMBER = re.compile(rf"(\d+|[{''.join(CHINESE_DIGITS | CHINESE_UNITS)}]+)")
GUTENBERG_START = re.compile(r"\*\*\* ?START OF TH\w+ PROJECT GUTENBERG[^*]{0,300}\*\*\*")
GUTENBERG_END = re.compile(r"\nEnd of (?:the |this )?Project Gutenberg|\*\*\* ?END OF TH\w+ PROJECT GUTENBERG")
INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
codecs.register_error("nul", lambda error: ("\0" * (error.end - error.start), error.end))


def parse_number(text: str) -> int:
    """Read 123, 一二三 or 一百二十三."""
    total = digits = 0
    for character in text:
        if character in CHINESE_UNITS:
            total += (digits or 1) * CHINESE_UNITS[character]
            digits = 0
        else:
            digits = 10 * digits + int(CHINESE_DIGITS.get(character, character))
    return total + digits


def get_sort_key(path: Path) -> list:
    parts = NUMBER.split(path.with_suffix("").as_posix().casefold())  # text and numbers alternate
    return [[parse_number(part) if index % 2 else part for index, part in enumerate(parts)], path]


def list_files(inputs: list[Path]) -> list[Path]:
    files = {path.resolve(): path for path in inputs if not path.is_dir()}
    for directory in filter(Path.is_dir, inputs):
        for path in filter(Path.is_file, directory.rglob("*")):
            if any(part.startswith(".") for part in path.relative_to(directory).parts):
                continue
            if path.suffix.lower() in SUFFIXES:
                files[path.resolve()] = path
            else:
                print(f"{path}: skipped, since its suffix is not one of {' '.join(SUFFIXES)}", file=sys.stderr)
    return sorted(files.values(), key=get_sort_key)


class TextReader:
    """Reads the records of each file, and counts what it drops. A plain text file is one record."""

    def __init__(self, encoding: str, field: str | None, skip_invalid: bool) -> None:
        self.encoding = encoding
        self.field = field
        self.skip_invalid = skip_invalid
        self.dropped: Counter[str] = Counter()

    def read_records(self, path: Path) -> list[str]:
        try:  # a stray byte becomes a NUL, so that one check finds both
            text = gpt.normalize(path.read_bytes().decode(self.encoding, "nul"))
        except LookupError as error:
            raise ValueError(f"--encoding: {error}") from error
        text = self.remove_invalid(text, path, 1)
        suffix = path.suffix.lower()
        if suffix not in JSON_SUFFIXES + CSV_SUFFIXES:
            return [self.remove_license(text)]
        records = []
        for line, record in self.parse_json(text, path) if suffix in JSON_SUFFIXES else self.parse_csv(text, path):
            gpt.require(self.field in record, f"{path}, line {line}: give one of {list(record)} as --field")
            gpt.require(isinstance(record[self.field], str), f"{path}, line {line}: {self.field} is not a string")
            records.append(self.remove_invalid(gpt.normalize(record[self.field]), path, line))
        return records

    def remove_invalid(self, text: str, path: Path, first_line: int) -> str:
        match = INVALID_CHARACTER.search(text)
        if not match:
            return text
        line = first_line + text.count("\n", 0, match.start())
        valid_text, count = INVALID_CHARACTER.subn("", text)
        message = f"{path}, line {line}: {count} bytes are NUL or not {self.encoding}"
        # So many are not strays: dropping them would garble a text that is in another encoding.
        gpt.require(count <= max(3, len(text) // 100), f"{message}. Give its --encoding: {gpt.ENCODINGS}")
        gpt.require(self.skip_invalid, f"{message}. Give its --encoding, or drop them with --skip-invalid")
        self.dropped["invalid bytes"] += count
        return valid_text

    def remove_license(self, text: str) -> str:
        books = GUTENBERG_START.split(text)[1:] or [text]
        body = "".join(GUTENBERG_END.split(book, maxsplit=1)[0] for book in books)
        self.dropped["characters of Project Gutenberg's header and license"] += len(text) - len(body)
        return body

    def parse_json(self, text: str, path: Path) -> Iterator[tuple[int, dict]]:
        for line, source in enumerate(text.split("\n"), 1):
            if not source.strip():
                continue
            try:
                record = json.loads(source)
            except ValueError, RecursionError:
                record = None
            gpt.require(isinstance(record, dict), f"{path}, line {line}: JSONL needs one JSON object on each line")
            yield line, record

    def parse_csv(self, text: str, path: Path) -> Iterator[tuple[int, dict]]:
        csv.field_size_limit(2**31 - 1)
        header_line = re.sub('"[^"]*"', "", text.lstrip("\n").partition("\n")[0])
        delimiter = max(",;\t", key=header_line.count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = filter(any, reader)
        try:
            header = [name.strip() for name in next(rows, [])]
            if self.field and self.field not in header:  # spreadsheets often capitalize their headers
                header = [self.field if name.casefold() == self.field.casefold() else name for name in header]
            gpt.require(header.count(self.field or "") < 2, f"{path}: the header names {self.field} more than once")
            for row in rows:
                gpt.require(
                    len(row) == len(header),
                    f"{path}, line {reader.line_num}: {len(row)} columns, but the header is {header}",
                )
                yield reader.line_num, dict(zip(header, row, strict=True))
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from error


def run_prepare(
    inputs: list[Path], output: Path, encoding: str, field: str | None, shuffle: bool, skip_invalid: bool
) -> None:
    files = list_files(inputs)
    gpt.require(not (output.exists() and any(map(output.samefile, files))), f"--output {output} is also an input")
    reader = TextReader(encoding, field, skip_invalid)
    records = []
    for path in files:
        file_records = [record.strip("\n") for record in reader.read_records(path)]
        print(f"{path}: {sum(map(len, file_records)):,} characters", file=sys.stderr)
        if shuffle and path.suffix.lower() not in JSON_SUFFIXES + CSV_SUFFIXES:
            file_records = file_records[0].split("\n")
        records += file_records
    record_count = len(records)
    records = [record for record in records if record.strip()]
    reader.dropped["blank records"] = record_count - len(records)
    gpt.require(records, "the inputs hold no text")
    if shuffle:
        random.Random(1).shuffle(records)
    separator = "\n\n" if any("\n" in record for record in records) else "\n"
    text = separator.join(records) + "\n"
    output.parent.mkdir(parents=True, exist_ok=True)
    gpt.write_atomically(output, text.encode())
    for name, count in (+reader.dropped).items():
        print(f"dropped {count:,} {name}", file=sys.stderr)
    print(f"wrote {len(text):,} characters to {output}, starting {text[:40]!r}", file=sys.stderr)


def main() -> None:
    parser = common.build_parser(__doc__, run_prepare)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="files and directories")
    parser.add_argument("--output", type=Path, required=True, help="the file to write")
    parser.add_argument("--encoding", default="utf-8", help="of the inputs")
    parser.add_argument("--field", help="the JSONL key or CSV column that holds the text")
    parser.add_argument("--shuffle", action="store_true", help="shuffle the lines of a list, or the records")
    parser.add_argument("--skip-invalid", action="store_true", help="drop stray bytes and NULs")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
