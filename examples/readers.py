"""Read files as people publish them: text, JSON, JSONL, CSV and TSV. Nothing is dropped without being counted."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gpt
import records

TEXT_SUFFIXES = (".txt", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
MAX_TITLE_LINES = 20
INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
ESCAPED_QUOTE = re.compile(r'(?m)(?:^|\t)"(?:[^"\t\n]*"")+[^"\t\n]*"(?:\t|$)')  # a TSV cell such as "a ""b"""
JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
codecs.register_error("nul", lambda error: ("\0" * (error.end - error.start), error.end))


# A parser yields (where a record is, the record). For a record that it cannot parse, it yields a ValueError.


def parse_json(text: str) -> Iterator[tuple[str, Any]]:
    """Parse one array or object, or else a value on each line."""
    try:
        document = JSON_DECODER.decode(text)
    except json.JSONDecodeError as error:
        is_array = text.lstrip().startswith("[") and error.msg != "Extra data"
        gpt.require(not is_array, f"line {error.lineno}: the JSON array is broken: {error.msg}")
    else:
        unit = "record" if isinstance(document, list) else "line"
        for number, record in enumerate(document if isinstance(document, list) else [document], 1):
            yield f"{unit} {number}", record
        return

    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"line {number}", JSON_DECODER.decode(line)
            except json.JSONDecodeError:
                yield f"line {number}", ValueError("JSONL needs one JSON value on each line")


def find_header(lines: list[str], names: list[str], default_delimiter: str) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that has all the names and, unlike a title, most cells."""
    candidates = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        delimiter = max(default_delimiter + ",;\t", key=re.sub('"[^"]*"', "", line).count)
        if declaration := re.match(r"(?i)sep=(.)", lines[0]):
            delimiter = declaration[1]
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        lacks_names = not all(records.find_keys(cells, [name]) for name in names)
        candidates.append((lacks_names, -len(list(filter(None, cells))), index, delimiter))
    return min(candidates)[2:] if candidates else (0, default_delimiter)


def split_rows(lines: list[str], start: int, **dialect: Any) -> Iterator[tuple[int, Any]]:
    """Yield each row with its line number. After a broken row, go on from its second line."""
    while start < len(lines):
        offset = start
        reader = csv.reader(map(lines.__getitem__, range(start, len(lines))), strict=True, **dialect)
        try:
            for row in reader:
                yield start + 1, row
                start = offset + reader.line_num
        except csv.Error as error:
            yield start + 1, ValueError(f"a quote in this row is not closed as CSV needs: {error}")
            start += 1


def has_literal_quotes(rows: Iterator[tuple[int, Any]]) -> bool:
    """Spreadsheets quote a TSV's cells, and most other programs do not. Read with quotes, such a file breaks, or has
    a cell that swallows the rows after it."""
    return any(isinstance(row, ValueError) or any("\n" in cell and "\t" in cell for cell in row) for _, row in rows)


def parse_csv(text: str, names: list[str], default_delimiter: str, dropped: Counter) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    start, delimiter = find_header(lines, names, default_delimiter)
    dropped["lines above a header"] += sum(bool(line.strip()) for line in lines[:start])
    dialect: dict = dict(delimiter=delimiter, skipinitialspace=True)
    if delimiter == "\t" and not ESCAPED_QUOTE.search(text) and has_literal_quotes(split_rows(lines, start, **dialect)):
        gpt.print_status("this TSV does not parse with quoting, so its quotes are read as text")
        dialect["quoting"] = csv.QUOTE_NONE

    header: list[str] = []
    for number, row in split_rows(lines, start, **dialect):
        if isinstance(row, ValueError):
            yield f"line {number}", row
        elif not header:
            header = [name.strip() for name in row]
            matches = [header.count(name) or len(records.find_keys(header, [name])) for name in names]
            gpt.require(max(matches, default=0) < 2, f"line {number}: {header} repeats a column")
        elif any(row):
            error = ValueError(f"{len(row)} columns, but the header is {header}") if len(row) != len(header) else None
            yield f"line {number}", error or dict(zip(header, row, strict=True))


@dataclass
class Reader:
    """Decodes and parses files, and counts what it drops."""

    encoding: str
    skip_invalid: bool = False
    dropped: Counter[str] = field(default_factory=Counter)

    def read_text(self, path: Path) -> str:
        """Return the text with plain line endings. Accents are composed only later, since that can break an escape."""
        content = path.read_bytes()
        try:  # a stray byte becomes a NUL, so that one check finds both
            text = content.decode(self.encoding, "nul").removeprefix("\ufeff")
        except LookupError as error:
            raise ValueError(f"--encoding: {error}") from error

        # Another encoding reads UTF-8 without an error, as garbage. Text in one is almost never valid UTF-8.
        with suppress(UnicodeDecodeError):
            is_garbled = content.decode("utf-8-sig") != text and not re.search(b"[\0\x1b]", content)
            advice = "prepare the other files alone with --encoding, and then join the result with it"
            gpt.require(not is_garbled, f"{path} is UTF-8, not {self.encoding}: {advice}")
        return self.remove_invalid(re.sub("\r\n?", "\n", text), path)

    def remove_invalid(self, text: str, path: Path) -> str:
        match = INVALID_CHARACTER.search(text)
        if not match:
            return text
        line = text.count("\n", 0, match.start()) + 1
        valid_text, count = INVALID_CHARACTER.subn("", text)
        message = f"{path}, line {line}: {count} bytes are NUL or not {self.encoding}"

        # So many are not strays: dropping them would garble a text that is in another encoding.
        gpt.require(count <= max(3, len(text) // 100), f"{message}. Give its --encoding: {gpt.ENCODINGS}")
        gpt.require(self.skip_invalid, f"{message}. Give its --encoding, or drop them with --skip-invalid")
        self.dropped["invalid bytes"] += count
        return valid_text

    def read_records(self, path: Path, text: str, names: list[str], convert: Callable) -> list:
        """Return convert(record) for each record in a file's text. `names` are the fields that it needs."""
        text = text.replace("\ufeff", "")  # joined files have a byte-order mark each
        suffix = path.suffix.lower()
        delimiter = "\t" if suffix == ".tsv" else ","
        parsed = parse_csv(text, names, delimiter, self.dropped) if suffix in CSV_SUFFIXES else parse_json(text)
        results = []
        errors = []
        try:
            for location, record in parsed:
                try:
                    if isinstance(record, ValueError):
                        raise record
                    result = convert(record)
                    parts = [result] if isinstance(result, str) else result
                    gpt.require(not any(map(INVALID_CHARACTER.search, parts)), "it holds a NUL or a lone surrogate")
                    results.append(result)
                except ValueError as error:
                    errors.append(f"{location}: {error}")
                    gpt.require(self.skip_invalid, f"{errors[0]}. --skip-invalid drops such records")

            # If no record is valid, the flags are wrong.
            gpt.require(results or not errors, "".join(errors[:1]))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, {error}") from None
        self.dropped["invalid records"] += len(errors)
        return results
