"""The oracle, ROUGE, and the choice of sentences, against plain code."""

import random
from collections import Counter, defaultdict
from itertools import combinations, pairwise

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from jagline.recipes.bertsum._rouge import Overlap, rouge_for
from jagline.recipes.bertsum._selection import Scored, choose_length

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
    assert choose_length([ranked(wanted)] * 5, rouge_for("en"), blocking=True).sentences == wanted


def test_a_gain_within_the_noise_does_not_lengthen_summaries():
    few = [ranked(2)] * 4 + [ranked(3)] * 5
    assert choose_length(few, rouge_for("en"), blocking=True).sentences == 2
    assert choose_length(few * 30, rouge_for("en"), blocking=True).sentences == 3


def with_words(rng, sentences):
    """A document of words from a small stock, each on a token of its own after a marker, with random logits."""
    rows = [rng.integers(9, size=rng.integers(1, 7)).tolist() for _ in range(sentences)]
    words = np.array([word for row in rows for word in (-1, *row)])
    arrays = words, rng.normal(-1, 2, (len(words), 4)), np.array([len(row) + 1 for row in rows])
    texts = [" ".join(f"w{word}" for word in row) for row in rows]
    return rows, Scored(texts, range(sentences), "", rng.random(sentences), arrays)


def expected_f1(rows, logits, chosen, reference_words):
    found, own = defaultdict(list), iter(logits)
    for row in rows:
        next(own)
        for place, each in zip(range(len(row)), own, strict=False):
            found[row[place]].append(each[:3])
            found[tuple(row[place : place + 2])].append(each[3:])
    counts = Counter(gram for number in chosen for gram in (*rows[number], *pairwise(rows[number])))
    gain = sum((1 / (1 + np.exp(-np.mean(found[gram], 0))))[:count].sum() for gram, count in counts.items())
    return gain / (sum(len(rows[number]) for number in chosen) + reference_words)


@pytest.mark.parametrize("seed", range(12))
def test_the_whole_summary_is_the_set_that_plain_code_expects_most_of(seed):
    rows, document = with_words(np.random.default_rng(seed), 1 + seed % 5)
    sets = [each for size in range(1, len(rows) + 1) for each in combinations(range(len(rows)), size)]
    for reference_words in (1, 6, 50):
        best = max(sets, key=lambda each: expected_f1(rows, document.words[1], each, reference_words))
        assert document.best_whole(reference_words, rouge_for("en"), blocking=False) == list(best)


def test_a_whole_summary_keeps_to_blocking_and_has_a_sentence_even_if_none_has_a_word():
    arrays = np.array([0, 1, 2, 0, 1, 2, 3]), np.full((7, 4), 9.0), np.array([3, 4])
    document = Scored(["a b c", "a b c d"], [0, 1], "", [0, 0], arrays)
    assert [document.best_whole(50, rouge_for("en"), blocking=each) for each in (False, True)] == [[0, 1], [1]]
    marks = Scored(["?", "!"], [0, 1], "", [0, 1], (np.array([-1, -1]), np.zeros((2, 4)), np.array([1, 1])))
    assert marks.best_whole(50, rouge_for("en"), blocking=True) == [1]
