import numpy as np
import pytest

from examples import train_bidirectional
from examples.text import Alphabet


def test_it_learns_where_words_end(capsys):
    losses = train_bidirectional.main(["--steps=60", "--batch=16", "--length=24", "--width=16"])
    assert losses[-10:].mean() < 0.7 * losses[0]
    assert "held-out lines" in capsys.readouterr().out


def test_lines_are_cut_at_a_word_and_padded():
    lines = train_bidirectional.split_lines("a bc  def\nalone\n\na bc def\nb a\n", steps=4)
    assert lines == [["a", "bc"], ["b", "a"]]
    batch = train_bidirectional.pad(lines, Alphabet("abc"), steps=4)
    np.testing.assert_array_equal(batch.lengths, [3, 2])
    np.testing.assert_array_equal(batch.ends_word.T, [[1, 0, 1, 0], [1, 1, 0, 0]])


def test_a_text_without_lines_of_words_is_refused(tmp_path, capsys):
    (tmp_path / "words.txt").write_text("one\nword\neach\n")
    with pytest.raises(SystemExit):
        train_bidirectional.main(["--text", str(tmp_path / "words.txt")])
    assert "at least two different lines" in capsys.readouterr().err
