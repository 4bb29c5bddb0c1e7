"""The held-out rows never share an opening with the training rows."""

import random

import pytest

from ft_notebooks.data import load_data
from ft_notebooks.data.splitting import split_positions
from ft_notebooks.errors import InputError


def questions(prompts):
    return load_data([{"prompt": prompt, "completion": f"answer {n}"} for n, prompt in enumerate(prompts)])


def split(rows, held_out=0.1, seed=0):
    return [rows.select(side) for side in split_positions(rows, held_out, seed)]


def openings(rows):
    return {" ".join(turns[0]["content"].lower().split()) for turns in rows["messages"]}


@pytest.mark.parametrize("seed", range(20))
def test_sides_are_disjoint_complete_and_not_empty(seed):
    rng = random.Random(seed)
    spellings = ["which bin {}?", "Which  BIN {}? ", "\nwhich\tbin {}?"]
    prompts = ["a", "b"] + [rng.choice(spellings).format(rng.randrange(8)) for _ in range(rng.randrange(40))]
    train, held = split(questions(prompts), held_out=rng.uniform(0.01, 0.99), seed=seed)
    assert len(train) and len(held) and not openings(train) & openings(held)
    assert sorted([*train["line"], *held["line"]]) == list(range(1, len(prompts) + 1))


def test_the_seed_decides_and_the_row_order_does_not():
    rows = questions(map(str, range(100)))
    first, shuffled, other = (
        set(split(data, seed=seed)[1]["line"])
        for data, seed in [(rows, 0), (rows.shuffle(seed=3), 0), (rows, 1)]
    )
    assert len(first) == 10 and first == shuffled != other
    assert len(split(rows, held_out=7)[1]) == 7


def test_a_different_size_is_reported(capsys):
    assert len(split(questions("aaabbb"), held_out=1)[1]) == 3
    assert "3 rows instead of 1" in capsys.readouterr().out


@pytest.mark.parametrize("held_out", [0, 0.0, 1.0, -1, 3, True, float("nan"), "10%"])
def test_impossible_sizes(held_out):
    with pytest.raises(InputError, match="held_out must be"):
        split(questions("abc"), held_out=held_out)


@pytest.mark.parametrize("prompts", ["a", "aA"])
def test_one_opening_cannot_be_split(prompts):
    with pytest.raises(InputError, match="eval_data="):
        split(questions(prompts))
