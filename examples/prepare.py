"""Make one clean UTF-8 training text from files and directories.

    python examples/prepare.py chapters --output book.txt
    python examples/prepare.py export.jsonl --field text --shuffle --output posts.txt
    python examples/prepare.py pairs.csv --template '{question} = {answer}' --output pairs.txt

Files are read in natural order, so chapter 2 precedes chapter 10. Project Gutenberg's header and license are removed.
"""

import random
import re
import sys
from pathlib import Path

import common
import gpt
import gutenberg
import readers
import records

RECORD_SUFFIXES = readers.JSON_SUFFIXES + readers.CSV_SUFFIXES
SUFFIXES = readers.TEXT_SUFFIXES + RECORD_SUFFIXES
CHINESE_DIGITS = {digit: value for digits in ("零一二三四五六七八九", "〇一两") for value, digit in enumerate(digits)}
CHINESE_UNITS = {"十": 10, "百": 100, "千": 1000}
NUMBER = re.compile(rf"(\d+|[{''.join(CHINESE_DIGITS | CHINESE_UNITS)}]+)")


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


def starts_as_json(path: Path) -> bool:
    with path.open("rb") as file:
        return b"{" in file.read(16)


def list_files(inputs: list[Path], has_fields: bool) -> list[Path]:
    files = {path.resolve(): path for path in inputs if not path.is_dir()}
    for directory in filter(Path.is_dir, inputs):
        for path in filter(Path.is_file, directory.rglob("*")):
            if any(part.startswith(".") for part in path.relative_to(directory).parts):
                continue
            if path.suffix.lower() in SUFFIXES or (has_fields and not path.suffix and starts_as_json(path)):
                files[path.resolve()] = path
            else:
                print(f"{path}: skipped, since its suffix is not one of {' '.join(SUFFIXES)}", file=sys.stderr)
    return sorted(files.values(), key=get_sort_key)


def holds_records(path: Path, text: str, template: records.Template | None) -> bool:
    """With --field or --template, any file is parsed, except a .txt or .md that does not start as JSON does."""
    suffix = path.suffix.lower()
    if not template:
        return suffix in RECORD_SUFFIXES
    return suffix not in readers.TEXT_SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def split_text(path: Path, text: str, separator: str) -> list[str]:
    """A separator has to fill a line, so that a record may contain it, unless it has newlines of its own."""
    pattern = re.escape(separator) if "\n" in separator else rf"(?m)^[ \t]*{re.escape(separator)}[ \t]*$"
    parts = re.split(pattern, text)
    gpt.require(len(parts) > 1 or separator == "\n", f"{path} has no line that is the --separator {separator!r}")
    return parts


def read_files(
    files: list[Path], reader: readers.Reader, template: records.Template | None, separator: str | None
) -> tuple[list[str], bool]:
    """Return the texts, and whether any file was parsed into records."""
    texts = []
    has_parsed = False
    for path in files:
        text = reader.read_text(path)
        if holds_records(path, text, template):
            names, convert = (template.names, template.format) if template else ([], records.format_record)
            parts = reader.read_records(path, text, names, convert)
            has_parsed = True
        else:
            body = gutenberg.remove_boilerplate(text)
            reader.dropped["characters of Project Gutenberg's header and license"] += len(text) - len(body)
            parts = [body] if separator is None else split_text(path, body, separator)
        print(f"{path}: {sum(map(len, parts)):,} characters", file=sys.stderr)
        texts += [gpt.normalize(part).strip("\n") for part in parts]
    gpt.require(has_parsed or not template, "--field and --template need JSON, or a file named .csv or .tsv")
    return texts, has_parsed


def run_prepare(
    inputs: list[Path],
    output: Path,
    encoding: str,
    field: list[str],
    template_source: str | None,
    separator: str | None,
    shuffle: bool,
    skip_invalid: bool,
) -> None:
    template = None if template_source is None else records.Template.parse(template_source)
    if field:
        template = records.Template.join_fields(field)
    if shuffle and separator is None:
        separator = "\n"
    files = list_files(inputs, has_fields=bool(template))
    gpt.require(not (output.exists() and any(map(output.samefile, files))), f"--output {output} is also an input")

    reader = readers.Reader(encoding, skip_invalid)
    all_texts, has_parsed = read_files(files, reader, template, separator)
    texts = [text for text in all_texts if text.strip()]
    reader.dropped["blank records"] = len(all_texts) - len(texts)
    gpt.require(texts, "the inputs hold no text")
    if shuffle:
        random.Random(1).shuffle(texts)

    # Each record ends in the terminator. Whole files, such as chapters, are only joined.
    terminator = records.choose_terminator(texts) if has_parsed or separator is not None else None
    joiner = terminator or ("\n\n" if any("\n" in text for text in texts) else "\n")
    text = joiner.join(texts) + (terminator or "\n")
    output.parent.mkdir(parents=True, exist_ok=True)
    gpt.write_atomically(output, text.encode())

    for name, count in (+reader.dropped).items():
        print(f"dropped {count:,} {name}", file=sys.stderr)
    print(f"wrote {len(text):,} characters to {output}, starting {text[:40]!r}", file=sys.stderr)
    if terminator:
        print(f"{len(texts):,} records. To sample one, give --stop {terminator!r}", file=sys.stderr)


def main() -> None:
    parser = common.build_parser(__doc__, run_prepare)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="files and directories")
    parser.add_argument("--output", type=Path, required=True, help="the file to write")
    parser.add_argument("--encoding", default="utf-8", help="of the inputs")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--field", action="append", help="a JSON key or CSV column; several are joined by newlines")
    group.add_argument("--template", dest="template_source", metavar="TEMPLATE", help="such as '{question} = {answer}'")
    parser.add_argument("--separator", type=records.unescape, help="the line between a text's records, such as %%")
    parser.add_argument("--shuffle", action="store_true", help="shuffle the lines of a list, or the records")
    parser.add_argument("--skip-invalid", action="store_true", help="drop and count invalid records and stray bytes")
    gpt.run_command(parser)


if __name__ == "__main__":
    main()
