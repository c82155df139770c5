"""Remove Project Gutenberg's headers and licenses from a text, and nothing around them."""

import re

SMALL_PRINT_END = r"\*END[ *]THE SMALL PRINT[^\n]*"
START = r"\*\*\* ?START OF TH\w+ (?:COPYRIGHTED )?PROJECT GUTENBERG[^*]{0,300}\*\*\*"
STARRED_END = r"\*\*\* ?END OF TH\w+ (?:COPYRIGHTED )?PROJECT GUTENBERG(?:[^*]{0,300}\*\*\*|[^\n]*)"
PLAIN_END = rf"^[* ]*End of (?:the |this )?Project Gutenberg(?:[\s\S]{{0,300}}?{STARRED_END}|[^\n]*)"
MARKER = re.compile(rf"(?P<start>{START})|(?P<small_print>{SMALL_PRINT_END})|{STARRED_END}|{PLAIN_END}", re.I | re.M)

HEADER_START = re.compile(
    r"(?im)\**The Project Gutenberg(?:'s)? E-?(?:book|text)"
    r"|(?:^|\ufeff)\**Project Gutenberg(?:['’]s| E)"
    r"|This eBook is for the use of anyone"
)
LICENSE_START = re.compile(r"(?i)\W{0,200}(?:This file should be named|Updated editions will|START: FULL LICENSE)")
LICENSE_END = re.compile(rf"(?i)about\s+new\s+eBooks\.(?:[\s\S]{{0,2500}}?END: FULL LICENSE ?\**)?|{SMALL_PRINT_END}")
MAX_HEADER_LENGTH = 4000
MAX_LICENSE_LENGTH = 25_000


def remove_boilerplate(text: str) -> str:
    """A header runs from its title line to a start marker, and a license from an end marker to its last sentence."""
    if "Gutenberg" not in text and "GUTENBERG" not in text:
        return text

    kept = []
    position = 0
    while marker := MARKER.search(text, position):
        start, end = marker.span()
        if marker.lastgroup:  # the oldest books have their license, the small print, in the header
            max_length = MAX_HEADER_LENGTH if marker["start"] else MAX_LICENSE_LENGTH
            title = HEADER_START.search(text, max(position, start - max_length), start)
            start = title.start() if title else start
        elif LICENSE_START.match(text, end) and (last := LICENSE_END.search(text, end, end + MAX_LICENSE_LENGTH)):
            end = last.end()
        kept.append(text[position:start])
        position = end
    return "".join([*kept, text[position:]])
