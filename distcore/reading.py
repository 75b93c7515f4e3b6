"""Reading the TOML files that users write, with errors that say how to mend them."""

import itertools
import json
import re
import reprlib
from typing import Any

import attrs

from distcore.errors import DistcoreError

MAX_NESTING = 16

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxtuple = _SHORT.maxlist = _SHORT.maxdict = 8

# Closing quotes are optional, so that one pass is enough however the text ends.
_STRING_OR_COMMENT = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|'
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
_PASTING_HINTS = (
    (r"^\s*```", "Remove the Markdown fence."),
    (r"[\u2018\u2019\u201c\u201d]", "Replace the curly quotes with straight ones."),
    (r"[\u2013\u2212]", "Replace the dash with a plain minus sign."),
    (r"[\u00a0\u200b\u202f\u3000\ufeff]", "Replace the special space with a plain one."),
)
_SYNTAX_HINTS = (
    (r"""[\w"']\s*:""", "Write = between a key and its value."),
    (r"\{[^}]*$", "A table in braces must be closed on the same line."),
)


def brief(value: object) -> str:
    """Return a ``repr`` that is short enough for a message, however large the value."""
    return _SHORT.repr(value)


@attrs.frozen(kw_only=True)
class TomlReader:
    """The reader of one kind of file."""

    noun: str
    """What the file describes, such as ``"plan"``."""
    error: type[DistcoreError]
    max_bytes: int
    if_empty: str
    """What to write into an empty file."""
    if_deep: str
    """The likely remedy for too much nesting."""
    hints: tuple[tuple[str, str], ...]
    """Patterns of this kind of file's usual syntax errors, each with its remedy."""

    def read(self, path: str) -> dict[str, Any]:
        """Return the contents of a file, whatever its line endings and Unicode encoding."""
        import tomllib

        text = self._text_of(path)
        if not text.strip():  # More likely the remains of a failed command than a wish for the defaults.
            raise self.error(f"The file is empty. {self.if_empty}")
        self._check_nesting(text)
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            advice = self._advice(text, str(error))
            raise self.error(f"This is not valid TOML: {str(error)[:300]}.{advice}") from None

    def _text_of(self, path: str) -> str:
        noun = self.noun
        try:
            with open(path, "rb") as file:
                data = file.read(self.max_bytes + 1)
        except FileNotFoundError:
            raise self.error(f"There is no such {noun} file. Check the path.") from None
        except IsADirectoryError:
            raise self.error(
                f"This is a directory. Give the path of a {noun} file, such as {noun}.toml."
            ) from None
        except (OSError, ValueError) as error:
            raise self.error(
                f"The {noun} file cannot be read: {getattr(error, 'strerror', error)}."
            ) from None
        if len(data) > self.max_bytes:
            raise self.error(
                f"A {noun} file has at most {self.max_bytes} bytes, and this has more. Is it a {noun}?"
            )
        encoding = json.detect_encoding(data)
        try:
            return re.sub(r"\r+\n?", "\n", data.decode(encoding))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise self.error(
                f"Line {line} is not {encoding.upper()} text. Save the {noun} as UTF-8."
            ) from None

    def _check_nesting(self, text: str) -> None:
        """Refuse what would overflow the parser's stack, or take it quadratic time."""
        bare = re.sub(_STRING_OR_COMMENT, "", text)
        depths = itertools.accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[\[\]{}]", bare))
        dots = (key.count(".") for key in re.split(r"[\n=,]", bare))
        if max(itertools.chain(depths, dots)) > MAX_NESTING:
            raise self.error(f"Keys, tables and lists nest at most {MAX_NESTING} deep. {self.if_deep}")
        if word := re.search(r"\b\w{256}", bare):
            raise self.error(
                f"{brief(word[0])} is too long: a number or a bare key has at most 255 characters."
            )

    def _advice(self, text: str, complaint: str) -> str:
        """Return the line that the parser complains of, and the likely remedy."""
        number = re.search(r"\(at line (\d+), column \d+\)$", complaint)
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        if complaint.startswith("Cannot"):
            hint = "Give each key and each table once."
        else:
            hints = (*_PASTING_HINTS, *self.hints, *_SYNTAX_HINTS)
            hint = next((hint for sign, hint in hints if re.search(sign, line[:200])), "")
        return f" The line is {brief(line.strip(' '))}. {hint}".rstrip()
