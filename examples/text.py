"""Real text for the examples: Python's own documentation, or a file of the user's."""

import os
import pathlib
import unicodedata
import warnings
from dataclasses import dataclass
from pydoc_data.topics import topics

import chardet
import numpy as np


class TextError(ValueError):
    """A file cannot be used as text. The message names the file and the fix."""


def load_text(path: str | os.PathLike[str] | None = None, encoding: str | None = None) -> str:
    """Read a corpus, without the differences that an editor does not show.

    It has "\\n" line ends, composed accents, ordinary spaces and none at the end of a line, and no
    byte order mark.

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
    encoding = encoding or _detect_encoding(data, path)
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise TextError(f"cannot read {path} as {encoding}; name its encoding ({error})") from None
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
    if not text.strip():
        raise TextError(f"{path} holds no text")
    lines = text.replace("\N{NO-BREAK SPACE}", " ").rstrip().splitlines()
    return unicodedata.normalize("NFC", "".join(f"{line.rstrip()}\n" for line in lines))


def _detect_encoding(data: bytes, path: str | os.PathLike[str]) -> str:
    found = chardet.detect(
        data, max_bytes=len(data) + 1, encoding_era=chardet.EncodingEra.MODERN_WEB
    )["encoding"]
    if found is None:
        raise TextError(
            f"{path} doesn't look like text: it has control bytes. If it is, name its encoding"
        )
    if not found.lower().startswith(("ascii", "utf")):
        warnings.warn(
            f"guessing that {path} is in {found}; if not, name its encoding", stacklevel=3
        )
    return found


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
