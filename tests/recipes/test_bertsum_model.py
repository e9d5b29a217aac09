"""Encoders, heads and losses."""

from dataclasses import replace

import pytest
import torch
from bertsum_samples import WORDS, documents, write_jsonl
from tiny_encoders import POSITIONS, WIDTH, tiny_encoder

import jagline as jl
from jagline.pipeline._packing import pack
from jagline.recipes._encoding import token_states
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.bertsum import recipe
from jagline.recipes.bertsum._model import SentenceScorer, build_head, ranking_loss
from jagline.recipes.bertsum._packing import Windowing

KINDS, HEADS = ["bert", "roberta", "xlnet"], ["linear", "transformer", "lstm"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return {kind: PretrainedEncoder(tiny_encoder(tmp_path_factory.mktemp(kind), kind, WORDS)) for kind in KINDS}


@pytest.fixture
def build(encoders, tmp_path):
    def run(kind, rows, **options):
        encoder = encoders[kind]
        options = recipe.Options(encoder=encoder.source, targets="oracle", **options)  # whose head starts random
        store = pack(recipe, [str(write_jsonl(tmp_path / "a.jsonl", rows))], tmp_path / "store", options, None)
        torch.manual_seed(0)
        marker_last = Windowing.of(encoder, None).marker_last
        return SentenceScorer(
            encoder.model(pretrained=True), options, marker_last=marker_last, with_words=True
        ).eval(), store

    return run


@pytest.mark.parametrize("pooling", ["mean", "marker"])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_equal_plain_code_window_by_window(build, encoders, kind, pooling):
    model, store = build(kind, documents(2, sentences=9), pooling=pooling, max_tokens=50, windows=True)
    for number, scores in enumerate(jl.predict(model, store)["scores"]):
        row, vectors = store[number], []
        sentences = encoders[kind].tokenizer(row["sentences"])["input_ids"]
        assert len(row["windows"]) > 1
        for size in row["windows"]:
            window, sentences = sentences[:size], sentences[size:]
            inputs = {"input_ids": torch.tensor([[token for ids in window for token in ids]])}
            assert inputs["input_ids"].shape[1] <= 50
            if kind != "roberta":
                inputs["token_type_ids"] = torch.tensor([[place % 2 for place, ids in enumerate(window) for _ in ids]])
            states = model.encoder(**inputs).last_hidden_state[0].split([len(ids) for ids in window])
            vectors += [part.mean(0) if pooling == "mean" else part[-(kind == "xlnet")] for part in states]
        torch.testing.assert_close(scores, model.head.score(torch.stack(vectors))[:, 0])


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_the_cpus_own_layers_have_the_gradients_and_the_noise_of_the_librarys(encoders, kind):
    torch.manual_seed(0)
    encoder = encoders[kind].model(pretrained=False)
    for parameter in encoder.parameters():
        parameter.data.normal_(std=0.4)
    rows = jl.Ragged.from_lengths(torch.randint(5, 50, (38,)).repeat(300), [7, 30, 1] * 300)
    ids, weights = rows.padded(encoder.config.pad_token_id), list(encoder.parameters())[:-2]  # not the pooler's

    def both():
        theirs = encoder(input_ids=ids, attention_mask=rows.mask.long()).last_hidden_state[rows.mask]
        return token_states(encoder, rows, None), theirs

    ours, theirs = (states.view(300, -1).var(0).mean().item() for states in both())
    assert ours == pytest.approx(theirs, rel=0.05)
    encoder.eval()
    found = [(states, torch.autograd.grad(states.sin().mean(), weights)) for states in both()]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("kind", "limit"), [("bert", POSITIONS), ("roberta", POSITIONS), ("xlnet", 700)])
def test_a_sentence_can_fill_the_encoders_whole_window(build, kind, limit):
    model, store = build(kind, [{"text": "boat " * 698}], max_words=1000)
    assert len(store[0]["tokens"]) == limit
    assert jl.predict(model, store)["scores"].values.isfinite().tolist() == [True]


@pytest.mark.parametrize(("max_tokens", "message"), [(POSITIONS + 1, "at most 128.*--windows"), (2, "no room")])
def test_a_window_that_cannot_work_is_refused(encoders, max_tokens, message):
    with pytest.raises(jl.JaglineError, match=message):
        Windowing.of(encoders["roberta"], max_tokens)


def test_a_markers_name_in_a_document_is_text(build, encoders):
    tokens = build("bert", [{"text": "boat [SEP] rope [CLS] wind"}])[1][0]["tokens"]
    assert set(tokens[1:-1]).isdisjoint(encoders["bert"].tokenizer.all_special_ids)


def test_segments_can_be_turned_off(build):
    interval, none = (
        jl.predict(*build("bert", documents(1), segments=name))["scores"].values for name in ("interval", "none")
    )
    assert not torch.allclose(interval, none, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_padding_does_not_change_a_heads_scores(name, training):
    torch.manual_seed(0)
    head = build_head(recipe.Options(head=name, targets="oracle", dropout=0), WIDTH).train(training)
    vectors, lengths = torch.randn(3, 9, WIDTH), [2, 7, 1]
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    with torch.set_grad_enabled(training):
        together = head(vectors.where(mask[..., None], 100 * vectors), mask)
        for row, length in enumerate(lengths):
            alone = head(vectors[row : row + 1, :length], mask[row : row + 1, :length])
            torch.testing.assert_close(together[row, :length], alone[0])


@pytest.mark.parametrize(("kind", "head"), list(zip(KINDS, HEADS, strict=True)))
def test_a_documents_scores_do_not_depend_on_its_batch(build, kind, head):
    model, store = build(kind, [*documents(1, sentences=2), {"text": "", "summary": "x"}, *documents(2)], head=head)
    model.cue_weights.data.normal_()
    model.word_head.state.weight.data.normal_()
    together, alone = (jl.predict(model, store, batch_size=size) for size in (4, 1))
    assert together["scores"].lengths.tolist() == alone["scores"].lengths.tolist() == [2, 0, 5, 5]
    for name in ("scores", "words"):
        torch.testing.assert_close(together[name].values, alone[name].values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_other_sentences_can_change_a_ranking(name):
    torch.manual_seed(0)
    head = build_head(replace(recipe.Options(), head=name, targets="oracle"), WIDTH).eval()
    vectors = torch.randn(1, 3, WIDTH, requires_grad=True)
    scores = head(vectors, torch.ones(1, 3, dtype=torch.bool))[0]
    (scores[1] - scores[0]).backward()
    assert vectors.grad[0, 2].abs().max() > 1e-3


def test_the_ranking_loss_equals_plain_code():
    scores = jl.Ragged.from_lengths(torch.tensor([0.5, -1.0, 2.0, 0.3, 0.1]), [3, 0, 2])
    rouge = scores.with_values(torch.tensor([0.1, 0.0, 0.9, 0.0, 0.4]))
    plain = [
        torch.nn.functional.kl_div(scores[row].log_softmax(0), (rouge[row] / 0.2).softmax(0), reduction="sum")
        for row in (0, 2)
    ]
    torch.testing.assert_close(ranking_loss(scores, {"rouge": rouge}), torch.stack(plain))
