import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from ft_notebooks.errors import InputError
from ft_notebooks.metrics import score_answers


def rouge_l(outputs, references):
    return score_answers(outputs, references, ["rouge_l"])["rouge_l"]


def test_plain_english_scores_as_in_the_reference_package():
    rng = random.Random(0)
    words = ["The", "cat's", "well-known", "3.5", "dog,", "ran", "snake_case", "(home)", "HOME"]
    for _ in range(100):
        output, reference = (" ".join(rng.choices(words, k=rng.randint(0, 9))) for _ in range(2))
        assert (
            rouge_l([output], [reference])
            == RougeScorer(["rougeL"]).score(reference, output)["rougeL"].fmeasure
        )


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        ("Кіт спить на вікні", "пес спить на ВІКНІ.", 0.75),
        ("我喜欢茶", "我喜欢猫", 0.75),
        ("किताब अच्छी", "कातिब अच्छी", 0.5),
        ("élève", "élevé", 0),
        ("+", "+", 1),
        ("", "anything", 0),
    ],
)
def test_other_scripts(output, reference, score):
    assert rouge_l([output], [reference]) == score


@pytest.mark.parametrize("arguments", [("ab", "ab"), ([], []), (["a"], ["a", "b"])])
def test_unpaired_texts_are_refused(arguments):
    with pytest.raises(InputError, match="two lists"):
        rouge_l(*arguments)
