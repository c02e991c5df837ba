from keras_attn.cli import show_accuracy, show_classes


def printed(capsys, predictions, expected):
    show_classes(predictions, expected)
    show_accuracy(predictions, expected)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]


def test_each_class_is_scored_over_the_records_that_have_an_answer(capsys):
    assert printed(capsys, ["a", "b", "b", "b", "a", "a"], ["a", "a", "a", "b", "c\x1b", ""]) == [
        "precision recall F1 texts class",
        "0.500 0.333 0.400 3 a",
        "0.333 1.000 0.500 1 b",
        "0.000 0.000 0.000 1 c",
        "commonest confusions",
        "2 a taken for b",
        "1 c taken for a",
        "macro F1 0.300",
        "accuracy 0.400",
    ]


def test_with_several_labels_an_empty_list_is_an_answer(capsys):
    assert printed(capsys, [["a", "b"], ["b"], ["a"], []], [["b", "a"], ["a"], [], []])[1:] == [
        "0.500 0.500 0.500 2 a",
        "0.500 1.000 0.667 1 b",
        "commonest confusions",
        "1 a taken for b",
        "macro F1 0.583",
        "micro F1 0.571",
        "exactly right 0.500",
    ]


def test_a_test_file_of_one_class_is_scored(capsys):
    assert printed(capsys, ["a"], ["a"])[1:3] == ["1.000 1.000 1.000 1 a", "macro F1 1.000"]
