"""Errors and warnings in the command's own flags.

The library words a message as its cause, then sentences of remedies, for Python. Here each ``keyword=value`` becomes
the flag of that name, and a remedy that only Python can follow is left out.
"""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction

from cubesr.errors import CubesrError

_PYTHON_ONLY = "\0"
_QUOTED = r"'[^']*'|\"[^\"]*\""
_VALUE = rf"True or False|{_QUOTED}|\[[^]]*]|\([^)]*\)|{{[^}}]*}}|[\d.]+ ?/ ?\d+|[\w.+-]*\w"
_HINT = r"(?: \((?P<hint>--[^)]*)\))?"
_PYTHON = re.compile(
    rf"(?<![^\s(])(?:(?P<keyword>[a-z][a-z0-9_]*)=(?P<value>{_VALUE})?(?=[\s.,;:)]|$)"
    r"|`(?!pip |hf |cubesr )[^`]*`"
    r"|(?P<function>cubesr\.[\w.]*\w|(?:open|to|select|fill)_[a-z0-9]+(?![\w/-]|\.\w))(?:\([^)]*\))?"
    r"|(?P<name>[a-z]+_[a-z_]+)(?![\w/=-]|\.\w)"
    rf"|(?P<text>{_QUOTED})){_HINT}"
)
_COMMANDS = {"train": "`cubesr train`", "fill_gaps": "`cubesr fill-gaps`", "to_cog": "--cog"}
_OTHER_NAMES = {"scale": "reflectance-scale"}  # where a command has no flag of the keyword's own name
_ANSWERS = {"True": "yes", "False": "no"}
_SENTENCE_END = re.compile(r"(?<=[.?]) ")
_ALTERNATIVE = re.compile(rf"(, or |; |(?::|,? as in|,? such as| or) (?={_PYTHON_ONLY}))")


def translate_advice(message: str, flags: Collection[str]) -> str:
    """``message`` for the user of a command that has ``flags``."""
    cause, *remedies = _SENTENCE_END.split(message)
    sentences = [_PYTHON.sub(lambda match: _translate(match, flags) or match[0], cause)]
    for remedy in remedies:
        first, *rest = _ALTERNATIVE.split(_PYTHON.sub(lambda match: _translate(match, flags) or _PYTHON_ONLY, remedy))
        clauses = [
            pair for pair in zip(["", *rest[::2]], [first, *rest[1::2]], strict=True) if _PYTHON_ONLY not in pair[1]
        ]
        if clauses:
            text = "".join(joint + clause for joint, clause in clauses).removeprefix(clauses[0][0]).rstrip(".")
            sentences.append((text[:1].upper() + text[1:] if _PYTHON_ONLY in first else text) + ".")
    return " ".join(sentences).replace(" None for any other", " - for any other")  # of a list of bands


def _translate(match: re.Match[str], flags: Collection[str]) -> str | None:
    """None if the command has no counterpart."""
    if match["text"]:
        return match[0]
    if match["name"]:
        return named if (named := f"--{match['name'].replace('_', '-')}") in flags else match[0]
    if match["function"]:
        return _COMMANDS.get(match["function"].removeprefix("cubesr."))
    if not match["keyword"]:
        return match["hint"] if match["hint"] in flags else None
    name, value = match["keyword"].replace("_", "-"), match["value"] or ""
    if value == "True or False":
        return f"--{name} or --no-{name}" if f"--no-{name}" in flags else None
    prefix = "no-" if value == "False" else "scene-" if value.startswith("{") else ""
    names = (f"--{prefix}{each}" for each in (name, _OTHER_NAMES.get(name)))
    if (flag := next((each for each in names if each in flags), None)) is None:
        return None
    if value == "None":
        return f"no {flag}"
    words = _split_value(value)
    return " ".join([flag, *([",".join(words)] if flag == "--dates" and words else words)])


def _split_value(value: str) -> list[str]:
    """A Python value as the words of a shell."""
    if value in ("True", "False"):
        return []
    if value.startswith("{"):
        pairs = re.findall(rf"({_QUOTED}): ([\w.]+)", value)
        return [shlex.quote(f"{key[1:-1]}={_ANSWERS.get(answer, 'yes|no')}") for key, answer in pairs]
    if "/" in value:
        with suppress(ValueError, ZeroDivisionError):
            return [f"{float(Fraction(value.replace(' ', ''))):.8g}"]
    words = re.findall(rf"{_QUOTED}|[^\s,()[\]]+", value)
    return ["-" if word == "None" else shlex.quote(word.strip("'\"")) for word in words]


@contextmanager
def rename_keywords(**names: str) -> Iterator[None]:
    """For a call whose keyword has another flag than that of the same name."""
    try:
        yield
    except CubesrError as error:
        error.args = (re.sub(rf"\b({'|'.join(names)})(?==)", lambda match: names[match[0]], str(error)),)
        raise
