"""Real text for the examples: Python's own documentation, or a file of the user's."""

import codecs
import os
import pathlib
import unicodedata
import warnings
from dataclasses import dataclass
from pydoc_data.topics import topics

import charset_normalizer
import numpy as np

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WINDOWS_WESTERN = "cp1252"


class TextError(ValueError):
    """A file cannot be used as text. The message names the file and the fix."""


def load_text(path: str | os.PathLike[str] | None = None, encoding: str | None = None) -> str:
    """Read a corpus, with "\\n" line ends, composed accents and no byte order mark.

    Args:
        path: A text file. The default is the text of Python's `help()` topics.
        encoding: The file's encoding. By default it is detected, with a warning for a guess.

    Raises:
        TextError: If the file is missing, empty, or not text in that encoding.
    """
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    try:
        data = pathlib.Path(path).read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    encoding = encoding or _evident_encoding(data)
    if encoding is None:
        encoding = _likeliest_encoding(data)
        if encoding is None:
            raise TextError(f"{path} doesn't look like text; if it is, name its encoding")
        warnings.warn(
            f"guessing that {path} is in {encoding}; if not, name its encoding", stacklevel=2
        )
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise TextError(f"cannot read {path} as {encoding}; name its encoding ({error})") from None
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
    if not text.strip():
        raise TextError(f"{path} holds no text")
    return unicodedata.normalize("NFC", "\n".join(text.splitlines()) + "\n")


def _evident_encoding(data: bytes) -> str | None:
    """The one that a byte order mark names, or UTF-8 if the data is valid in it."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark can be valid UTF-8, but is full of zeros.
    if b"\0" not in data and data.decode("utf-8", "ignore").encode() == data:
        return "utf-8"
    return None


def _likeliest_encoding(data: bytes) -> str | None:
    """A statistical guess, or `None` for binary data."""
    matches = charset_normalizer.from_bytes(data)
    best = matches.best()
    if best is None or "\0" in str(best):
        return None
    # Latin code pages differ in a few letters. If they fit a language alike, take the commonest.
    for match in matches:
        if _WINDOWS_WESTERN in match.could_be_from_charset and match.coherence >= best.coherence:
            return _WINDOWS_WESTERN
    return best.encoding


@dataclass(frozen=True)
class Alphabet:
    """Numbers the characters of a text."""

    characters: str

    @classmethod
    def of(cls, text: str) -> "Alphabet":
        """The characters that occur in `text`."""
        return cls("".join(sorted(set(text))))

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        """One int32 token for each character."""
        tokens = {character: token for token, character in enumerate(self.characters)}
        return np.fromiter(map(tokens.__getitem__, text), np.int32, len(text))

    def decode(self, tokens: np.ndarray) -> str:
        """The inverse of `encode`."""
        return "".join(self.characters[token] for token in tokens)
