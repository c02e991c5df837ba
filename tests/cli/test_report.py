import io
import sys

import pytest

from keras_attn.cli.report import accuracy, bleu, chrf, show_samples, write_predictions


def test_each_prediction_is_one_line(tmp_path):
    write_predictions(tmp_path / "out", ["a\r\nb", "", "好\u2028c\x85d\x0ce"])
    assert (tmp_path / "out").read_bytes() == "a b\n\n好 c d e\n".encode()


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_predictions(tmp_path / "out", ["old"])
    with pytest.raises(TypeError):
        write_predictions(tmp_path / "out", ["new", None])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old\n"]


def test_accuracy_is_over_labelled_records():
    assert accuracy(["a", "a", "b", "b"], ["a", "unseen", "", "b"]) == 2 / 3
    assert accuracy(["a"], [""]) is None
    with pytest.raises(ValueError, match="1 predictions for 2"):
        accuracy(["a"], ["a", "b"])


def test_bleu_is_over_records_with_a_reference():
    # The precisions are 4/5, 3/4, 2/3 and 1/2, whose product is 1/5.
    assert bleu(["a b c d x", "z"], ["a b c d e", ""], "none") == pytest.approx(100 * 0.2**0.25)
    assert bleu(["一二三四六"], ["一二三四五"], "zh") == pytest.approx(100 * 0.2**0.25)
    assert bleu(["a"], [""], "13a") is None


def test_chrf_is_over_records_with_a_reference():
    # Precision equals recall, and for 1 to 6 characters is 5/6, 4/5, 3/4, 2/3, 1/2 and 0.
    assert chrf(["一二三四五七", "z"], ["一二三四五六", ""]) == pytest.approx(100 * 3.55 / 6)
    assert chrf(["a"], [""]) is None


def test_tokenised_text_draws_no_complaint(caplog):
    assert bleu(["a b c d ."] * 101, ["a b c d ."] * 101, "13a") == pytest.approx(100)
    assert not caplog.records


def test_samples_print_on_an_ascii_terminal(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    show_samples([("the $T$\nis 好\x07", "tea")], ["positive"], [""])
    assert terminal.buffer.getvalue() == b"    input: the [tea] is \\u597d\npredicted: positive\n\n"
