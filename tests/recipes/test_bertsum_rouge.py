"""The oracle, ROUGE, and the choice of sentences, against plain code."""

import random
from itertools import combinations

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from jagline.recipes.bertsum._rouge import Overlap, Scored, choose_count, rouge_for

PLAIN = RougeScorer(["rouge1", "rouge2"])


def small_cases():
    rng = random.Random(0)
    for _ in range(60):
        sentences = [rng.choices("abcdefgh", k=rng.randint(0, 5)) for _ in range(rng.randint(0, 7))]
        yield sentences, rng.choices("abcde", k=rng.randint(0, 9))


def value(sentences, reference, chosen):
    text = "\n".join(" ".join(sentences[number]) for number in chosen)
    return round(sum(score.fmeasure for score in PLAIN.score(" ".join(reference), text).values()), 10)


@pytest.mark.parametrize("most", [1, 3, 4])
def test_the_exhaustive_oracle_equals_a_brute_force_search(most):
    for sentences, reference in small_cases():
        every = [list(chosen) for size in range(most + 1) for chosen in combinations(range(len(sentences)), size)]
        best = max(every, key=lambda chosen: value(sentences, reference, chosen))
        assert Overlap(sentences, reference).exhaustive(most) == best


def test_the_greedy_oracle_and_each_sentences_own_score_equal_plain_code():
    for sentences, reference in small_cases():
        chosen = []
        for _ in range(3):
            steps = [chosen, *(sorted([*chosen, number]) for number in range(len(sentences)) if number not in chosen)]
            chosen = max(steps, key=lambda step: value(sentences, reference, step))
        overlap = Overlap(sentences, reference)
        assert overlap.greedy(3) == chosen
        assert overlap.alone() == pytest.approx([value(sentences, reference, [n]) for n in range(len(sentences))])


def test_the_exhaustive_oracle_finds_what_the_greedy_one_misses():
    overlap = Overlap([list("abc"), list("bcde"), list("def")], list("abcdef"))
    assert overlap.exhaustive(2) == [0, 2]
    assert 1 in overlap.greedy(2)


def test_the_oracle_takes_nothing_when_nothing_overlaps():
    overlap = Overlap([["a"], ["b"]], ["c"])
    assert overlap.greedy(3) == overlap.exhaustive(3) == []


def test_scores_are_those_of_rouge_score_with_stemming():
    reference = "The harbour's cranes re-opened.\nShips were loading 3,000 tons (at Café Nord)."
    summary = ["A ship loads 3,000 tons at the cafe.", "Cranes\tre-open in the HARBOUR's north."]
    theirs = RougeScorer(["rouge1", "rouge2", "rougeLsum"], use_stemmer=True).score(reference, "\n".join(summary))
    ours = rouge_for("en").mean([reference], [summary])
    assert list(ours) == ["rouge1", "rouge2", "rougeL"]
    assert list(ours.values()) == pytest.approx([100 * score.fmeasure for score in theirs.values()])


def test_other_languages_keep_their_words():
    assert rouge_for("ru").tokenize("Порт открыт, Größe 港口 बंदरगाह।") == [
        "порт",
        "открыт",
        "grösse",
        "港",
        "口",
        "बंदरगाह",
    ]


def test_blocking_passes_over_a_repeated_trigram_and_the_order_is_the_documents():
    sentences = [
        "Too short.",
        "Rain fell all day.",
        "So THE PORT, reopened.",
        "The port reopened today.",
        "The port shut.",
    ]
    document = Scored(sentences, [1, 2, 3, 4], "", [1.0, 3.0, 4.0, 2.0])
    assert document.best(2, blocking=True) == [3, 4]
    assert document.best(2, blocking=False) == [2, 3]
    assert document.best(9, blocking=True) == [1, 3, 4]


def ranked(wanted):
    sentences = [f"a{number} b{number} c{number}" for number in range(9)]
    return Scored(sentences, range(9), "\n".join(sentences[:wanted]), -np.arange(9.0))


@pytest.mark.parametrize("wanted", [1, 2, 6])
def test_the_count_that_scores_best_is_chosen(wanted):
    count, tried = choose_count([ranked(wanted)] * 5, rouge_for("en"), blocking=True)
    assert count == wanted
    assert tried[wanted] == 100


def test_a_gain_within_the_noise_does_not_lengthen_summaries():
    few = [ranked(2)] * 4 + [ranked(3)] * 5
    count, tried = choose_count(few, rouge_for("en"), blocking=True)
    assert tried[3] > tried[2]
    assert count == 2
    assert choose_count(few * 30, rouge_for("en"), blocking=True)[0] == 3
