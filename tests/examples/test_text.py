import unicodedata

import pytest

pytest.importorskip("chardet")

from examples.text import Alphabet, TextError, load_text

FRENCH = "Le café était déjà fermé à l'hôtel.\n\n« Où êtes-vous ? » Ça coûte 5 €.\n"
RUSSIAN = "Вчера вечером мы долго гуляли по старому городу и говорили про книги.\n" * 3
CZECH = "Včera večer jsme se procházeli starým městem a mluvili o knihách, které přečteme.\n"
JAPANESE = "昨日の夜、私たちは古い町を歩きながら、本について長い間話しました。\n" * 3


@pytest.fixture
def load(tmp_path):
    def load(data, encoding=None):
        path = tmp_path / "corpus.txt"
        path.write_bytes(data)
        return load_text(path, encoding)

    return load


def test_the_default_text_is_pythons_documentation():
    text = load_text()
    assert len(text) > 100_000
    assert "assert" in text


@pytest.mark.filterwarnings("ignore:guessing")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_line_ends_and_encodings_make_no_difference(load, encoding, line_end):
    assert load(FRENCH.replace("\n", line_end).encode(encoding)) == FRENCH


@pytest.mark.parametrize(
    ("text", "encoding"), [(CZECH, "cp1250"), (RUSSIAN, "cp1251"), (JAPANESE, "shift_jis")]
)
def test_detects_other_scripts_and_says_that_it_guessed(load, text, encoding):
    with pytest.warns(UserWarning, match="guessing that .*corpus.txt is in"):
        assert load(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "Quando arrivò in città era già sera, e non trovò più nessuno che lo aspettasse.\n" * 3,
        "A informação não está disponível, porém você poderá voltar amanhã.\n" * 3,
        "Nothing but ASCII for a long while.\n" * 8000 + FRENCH,
    ],
    ids=["italian", "portuguese", "late accents"],
)
@pytest.mark.filterwarnings("ignore:guessing")
def test_windows_western_is_not_taken_for_its_neighbours(load, text):
    assert load(text.encode("cp1252")) == text


@pytest.mark.filterwarnings("error")
def test_invisible_spaces_make_no_difference(load):
    untidy = FRENCH.replace(" ", "\N{NO-BREAK SPACE}").replace("\n", " \t\n") + "\n  \n"
    assert load(untidy.encode()) == FRENCH


def test_a_named_encoding_wins(load):
    assert load("é\n".encode(), "latin-1") == "Ã©\n"


def test_accents_are_composed(load):
    assert load(unicodedata.normalize("NFD", FRENCH).encode()) == FRENCH


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"", None, "holds no text"),
        (b"\xef\xbb\xbf \r\n", None, "holds no text"),
        (bytes(range(256)) * 8, None, "doesn't look like text"),
        (b"caf\xe9", "utf-8", "as utf-8"),
        (b"text", "no-such-codec", "no-such-codec"),
    ],
)
def test_errors_name_the_file_and_the_cause(load, data, encoding, message):
    with pytest.raises(TextError, match=f"corpus.txt.*{message}"):
        load(data, encoding)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TextError, match=r"absent\.txt"):
        load_text(tmp_path / "absent.txt")


def test_alphabet_round_trips():
    alphabet = Alphabet.of(FRENCH)
    tokens = alphabet.encode(FRENCH)
    assert tokens.max() == len(alphabet) - 1
    assert alphabet.decode(tokens) == FRENCH
