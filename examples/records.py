"""Records as text: templates, the chat format, and the terminator that ends each record."""

import itertools
import re
from collections.abc import Iterable
from string import Formatter
from typing import Any

import common
import gpt

END_OF_TURN = "␞"
ROLE_NAMES = {"human": "user", "gpt": "assistant", "developer": "system"}
CHAT_FIELDS = ("messages", "conversations")


def unescape(text: str) -> str:
    return text.replace(r"\n", "\n")


def fold_name(name: str) -> str:
    return gpt.normalize(name).strip().casefold()


def find_keys(record: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the keys that have one of these names. Spreadsheets often change the letter case, which is ignored."""
    folded_names = list(map(fold_name, names))
    return [key for key in record if fold_name(key) in folded_names]


def get_field(record: Any, *names: str) -> Any:
    gpt.require(isinstance(record, dict), f"the record is not an object, so it has no {names[0]}")
    if names[0] in record:
        return record[names[0]]
    keys = find_keys(record, names)
    gpt.require(len(keys) == 1, f"no single field is named {names[0]}; the fields are {list(record)}")
    return record[keys[0]]


def to_text(value: Any, name: str) -> str:
    """Join a list of lines. Numbers were parsed as strings, so that they stay as they were written."""
    if isinstance(value, list):
        return "\n".join(to_text(line, name) for line in value)
    if isinstance(value, dict) and value.get("type") == "text":  # a part of a chat message
        value = value.get("text")
    if isinstance(value, bool):
        value = str(value).lower()
    gpt.require(isinstance(value, str), f"{name} is not a string")
    return value


def read_messages(record: Any) -> list[dict[str, str]]:
    """Return a chat record's messages, each with a role and a content."""
    turns = get_field(record, *CHAT_FIELDS)
    gpt.require(isinstance(turns, list) and turns, "the record holds no list of messages")

    # Some collections keep the system message in a field of its own.
    system_keys = filter(record.get, find_keys(record, ["system"]))
    messages = [dict(role="system", content=to_text(record[key], key)) for key in system_keys]
    for message in turns:
        role = fold_name(to_text(get_field(message, "role", "from"), "role"))
        content = to_text(get_field(message, "content", "value"), "content")
        messages.append(dict(role=ROLE_NAMES.get(role, role), content=content))
    return messages


def format_chat(messages: list[dict[str, str]], add_reply_prompt: bool = False) -> str:
    """The plain chat format. Each message is "role: content", END_OF_TURN and a newline."""
    contents = "".join(message["content"] for message in messages)
    gpt.require(END_OF_TURN not in contents, f"a message holds {END_OF_TURN}, which ends a turn in the chat format")
    text = "".join(f"{message['role']}: {message['content']}{END_OF_TURN}\n" for message in messages)
    return f"\n{text}assistant: " if add_reply_prompt else text


def format_record(record: Any) -> str:
    """Return the text of a record that needs no template: a string, a list of lines, or a chat."""
    if not isinstance(record, dict):
        return to_text(record, "the record")
    gpt.require(find_keys(record, CHAT_FIELDS), f"give one of {list(record)} as --field, or a --template")
    return format_chat(read_messages(record))


class Template:
    """Literal text and field names, in turn. A value is inserted as it is, and never read as a template itself."""

    def __init__(self, literals: list[str], names: list[str]) -> None:
        self.literals = literals  # one before each field, and one after the last
        self.names = names

    @classmethod
    def parse(cls, source: str) -> "Template":
        literals = [""]
        names = []
        for literal, name, specification, conversion in Formatter().parse(unescape(source)):
            gpt.require(name != "" and not specification and not conversion, "--template takes only {name} fields")
            literals[-1] += literal
            if name:
                names.append(name)
                literals.append("")
        gpt.require(names, f"--template {source!r} has no {{name}} field")
        return cls(literals, names)

    @classmethod
    def join_fields(cls, names: list[str]) -> "Template":
        return cls(["", *["\n"] * (len(names) - 1), ""], names)

    def split(self, record: Any) -> tuple[str, str]:
        """Return the text before the last field, and the rest."""
        parts = [self.literals[0]]
        for name, literal in zip(self.names, self.literals[1:], strict=True):
            value = get_field(record, name)
            is_chat = fold_name(name) in CHAT_FIELDS and isinstance(value, list) and dict in map(type, value)
            parts.append((format_record({name: value}) if is_chat else to_text(value, name)) + literal)
        return "".join(parts[:-1]), parts[-1]

    def format(self, record: Any) -> str:
        return "".join(self.split(record))


def choose_terminator(records: list[str]) -> str:
    """Return the first of a newline, a blank line, a line of %, a line of %%, ... that occurs in no record."""
    if not any("\n" in record for record in records):
        return "\n"
    terminators = (f"\n{'%' * count}\n" for count in itertools.count())
    return next(end for end in terminators if not any(end in f"\n{record}\n" for record in records))


def read_terminator(checkpoint: str) -> str | None:
    """Return the terminator that ends a run's training text, if the run and its text are still there."""
    try:
        saved = gpt.read_checkpoint(common.get_run_directory(checkpoint) / "last.pt", "data")
        text = gpt.read_text(saved["data"], saved["config"]["encoding"])
    except (OSError, ValueError):
        return None
    match = re.search(r"\n%*\n\Z", text[-100:])
    return match[0] if match and text.count(match[0]) > 1 else "\n"
