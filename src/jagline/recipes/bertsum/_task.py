"""The task: sentences' scores and the summary that they choose, with the report's panels and the ONNX form."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import compress, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

import jagline as jl
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, OnnxForm, Port, Setup, Splits, Task
from jagline.recipes._stores import rows_where, settings_version
from jagline.recipes._text import ENCODER, refuse_if_finished, shortened
from jagline.recipes.bertsum._model import (
    LstmHead,
    SentenceScorer,
    has_intervals,
    losses,
    parameter_groups,
    sentences_and_windows,
    training_defaults,
)
from jagline.recipes.bertsum._options import Options
from jagline.recipes.bertsum._packing import CUES, MODEL_COLUMNS, REPEATS, VERSION, WORD_COLUMNS, WORD_CUES, in_groups
from jagline.recipes.bertsum._preprocessor import (
    DocumentPreprocessor,
    for_training,
    has_summary,
    report_gaps,
    require_summaries,
    with_summaries,
)
from jagline.recipes.bertsum._rouge import KINDS, rouge_for
from jagline.recipes.bertsum._selection import (
    BEAM,
    CANDIDATES,
    Scored,
    Selection,
    choose_length,
    mean_words,
    scored_documents,
)
from jagline.recipes.panels import MarkedText, Panel, Sample
from jagline.util._estimates import mean_of
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

_SELECTION = "selection.json"
_USUAL_COUNT = 3
_CHOOSING_DOCUMENTS = 2000
_ARTICLES, _ROWS_TRIED = 3, 24
_MOST_SENTENCES, _LONGEST_SENTENCE = 25, 1000

_TOKENS, _SENTENCES = ("windows", "tokens"), ("documents", "sentences")
_LONGEST_SAMPLE = 512
_STEPS = [
    "Split the text into sentences at line breaks and by the sentencex library, in the language.",
    "Keep the first max_sentences that have min_words words or more; if none has, the first max_sentences of all. Cut "
    "each to max_words words, and make it lower case if lowercase is true.",
    "Encode each sentence by preprocessing/encoder/tokenizer.json, without special tokens, and put the ids of before "
    "and after around it. Cut the ids between them so that the whole is at most max_tokens long.",
    "Fill a window with whole sentences of one document, up to max_tokens. If windows is true, go on in further "
    "windows; otherwise the rest is not scored.",
    "For the cues, take each kept sentence's words as ROUGE does: in English, by rouge-score with stemming. For each "
    "distinct word of the sentence that has over three letters or is not ASCII, count the kept sentences that hold "
    "it; if there is no such word, take one count of 1. "
    "The cues are mean(ln(count)) - 0.7 and 2 * mean(count > 1) - 1.",
]
_SELECTING = (
    "Take a document's sentences by falling score until the number in sentences is reached. If blocking is true, pass "
    "over one that shares three words in a row with one taken. The summary has them in document order."
)
_WORD_STEP = (
    "A word belongs to the token that holds its first character. If the word is in count of the n kept sentences, that "
    "token's word_cues are ln(count), count == 1 and count / n."
)
_SELECTING_WHOLE = (
    "Average each distinct word's and each pair's logits over its places, and take the sigmoid. A set of sentences "
    "gains a word's first chance if it has the word, the second too if it has it twice, and so on, and each of its "
    f"pairs' chances. Among the {CANDIDATES} best sentences, search with a beam of {BEAM} for the set with the most "
    "gain over its words plus reference_words. If blocking is true, no two of its sentences share three words in a row."
)


class Summarisation(Task[DocumentPreprocessor, Options]):
    """Scores sentences and words. A trained run's `selection` chooses summaries from the scores."""

    schema = pa.schema({"id": pa.string(), "summary": pa.string()})
    batch_size = 8
    _answer_columns = ("reference",)

    def __init__(
        self, preprocessor: DocumentPreprocessor, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self._rouge = rouge_for(preprocessor.packing.language)
        if run is not None:
            self.selection = _selection_of(run, scoring.sentences, scoring.blocking)

    def build_model(self, *, pretrained: bool = False) -> nn.Module:
        network = self.preprocessor.encoder.model(pretrained=pretrained)
        marker_last, with_words = self.preprocessor.windowing.marker_last, self.preprocessor.with_words
        return SentenceScorer(network, self.options, marker_last=marker_last, with_words=with_words)

    def setup(self, splits: Splits, data: Data) -> Setup:
        options, packing = self.options, self.preprocessor.packing
        train = for_training(splits.train, packing, ", ".join(data.train))
        width, with_words = self.preprocessor.encoder.config.hidden_size, self.preprocessor.with_words
        version = settings_version(data.resumed, VERSION)
        settings = {"encoder": self.preprocessor.encoder_name, "packing": asdict(packing), "words": with_words}
        columns = [*MODEL_COLUMNS, options.targets, *(WORD_COLUMNS if with_words else ())]
        return Setup(
            # An earlier run's weights replace the published ones, which then need not be fetched.
            build_model=partial(self.build_model, pretrained=data.resumed is None and data.init is None),
            loss=partial(losses, targets=options.targets),
            train=train,
            valid=splits.valid,
            test=splits.test,
            metrics=[partial(_validation_scores, options=options, language=packing.language)],
            batching=jl.Batching(columns=columns, length_column="tokens", group_by_length=True),
            defaults=training_defaults(train, options, width, version),
            settings={"version": version} | settings,
            parameter_groups=partial(parameter_groups, options=options, width=width),
            finish=None if options.sentences else partial(self._choose_and_save_length, splits, data.device),
        )

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        store: Any = encoded.store
        if isinstance(store, jl.Store) and store.path.parent == scorer.run.path:
            # The run's own test split was packed in training, and --windows or --max-sentences ask for other rows.
            store = scorer.encode(store, labelled=True).store
        require_summaries(store, "the input")
        store, sentences = with_summaries(store), 0
        each: dict[str, list[np.ndarray]] = defaultdict(list)
        for batch, output in scorer.stream(Encoded(store)):
            documents = scored_documents(batch, output)
            references = [document.reference for document in documents]
            systems = self._model_and_baselines(documents, batch["oracle"].tolist())
            sentences += sum(map(len, systems["model"]))
            for system, chosen in systems.items():
                each[system].append(self._rouge.each(references, chosen))
        by_kind = {system: dict(zip(KINDS, np.concatenate(parts).T, strict=True)) for system, parts in each.items()}
        scores = {name: mean_of(values, best=100) for name, values in by_kind.pop("model").items()}
        baselines = {system: {name: float(own[name].mean()) for name in own} for system, own in by_kind.items()}
        count = sentences / len(store) if self.selection.reference_words else self.selection.sentences
        return {"rows": len(store)} | scores | {"sentences": count, "baselines": baselines}

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        report_gaps(encoded.store, "empty", "cut")
        for batch, output in scorer.stream(encoded):
            chosen = self.selection.summaries(scored_documents(batch, output))
            yield {"id": batch["id"], "summary": pa.array(map("\n".join, chosen), pa.string())}

    def _choose_and_save_length(self, splits: Splits, device: str, run: jl.Run, model: SentenceScorer) -> None:
        """After training, choose how long summaries are, and keep that in the run."""
        store, name = (splits.train, "training") if splits.valid is None else (splits.valid, "validation")
        usable = np.flatnonzero(has_summary(store))
        most = _CHOOSING_DOCUMENTS if splits.valid is not None else _CHOOSING_DOCUMENTS // 10
        rows = usable[:: math.ceil(len(usable) / most)]
        sample = rows_where(store, np.isin(np.arange(len(store)), rows), "the documents that choose a summary's length")
        output = jl.predict(model, sample, batch_size=self.batch_size, device=device)
        documents = scored_documents(jl.take(store, rows), output)
        way = choose_length(documents, self._rouge, blocking=self.options.blocking == "trigram")
        count = np.mean([len(way.numbers(document)) for document in documents])
        length = {"sentences": way.sentences or max(1, round(count)), "reference_words": way.reference_words}
        write_json(run.path / _SELECTION, {"format": "jagline-selection", "version": VERSION} | length)
        say(f"summaries of {len(rows):,} {name} documents have {count:.1f} sentences on average")

    def _model_and_baselines(self, documents: list[Scored], oracles: list[list[bool]]) -> dict[str, list[list[str]]]:
        systems = {"model": self.selection.summaries(documents)}
        for count in sorted({1, 2, 3, self.selection.sentences}):
            systems[f"lead-{count}"] = [document.text(document.eligible[:count]) for document in documents]
        systems["oracle"] = [
            document.text(list(compress(document.eligible, taken)))
            for document, taken in zip(documents, oracles, strict=True)
        ]
        return systems


def _validation_scores(
    output: Mapping[str, jl.Ragged], columns: Mapping[str, Any], options: Options, language: str
) -> dict[str, float]:
    """The loss is first, so it picks the best model: ROUGE on a few hundred documents is too noisy for that."""
    documents, rouge = scored_documents(columns, output), rouge_for(language)
    way = Selection(rouge=rouge, blocking=options.blocking == "trigram", sentences=options.sentences or 0)
    terms: Any = losses(output, columns, options.targets)
    if "words" in output:
        way = replace(way, reference_words=mean_words(documents, rouge))
    elif not way.sentences:
        way = choose_length(documents, rouge, blocking=way.blocking)
    loss = sum(term.sum().item() / max(len(term), 1) for term in (terms.values() if "words" in output else [terms]))
    chosen = way.summaries(documents)
    length = {"sentences": way.sentences or float(np.mean(list(map(len, chosen))))}
    return {"loss": loss} | rouge.mean((document.reference for document in documents), chosen) | length


def _selection_of(run: jl.Run, sentences: int | None = None, blocking: str | None = None) -> Selection:
    """With the length that is given, or that the run chose, or its best validation's if it is unfinished."""
    options, path = Options(**run.settings["options"]), run.path / _SELECTION
    rouge = rouge_for(run.settings["setup"]["packing"]["language"])
    way = partial(Selection, rouge=rouge, blocking=(blocking or options.blocking) == "trigram")
    if count := sentences or options.sentences:
        return way(sentences=count)
    if not path.exists():
        refuse_if_finished(run, _SELECTION)
        count = max(1, round(run.metrics.get("sentences", _USUAL_COUNT)))
        say(f"{run.url or run.path} is unfinished; summaries have {count} sentences unless you pass --sentences")
        return way(sentences=count)
    saved = read_versioned(path, "selection", VERSION)
    count, words = saved.get("sentences", 0), saved.get("reference_words", 0)
    if not (isinstance(count, int) and count >= 1 and isinstance(words, (int, float)) and words >= 0):
        raise jl.JaglineError(f"{path} is damaged: it has no length for summaries; pass --sentences")
    return way(sentences=count, reference_words=words)


def panels(sample: Sample) -> Iterator[Panel]:
    """For a run's report: the chosen sentences of a few articles, beside their references."""
    selection = _selection_of(sample.run)
    tried = sample.pick(_ROWS_TRIED)
    rows = tried[jl.take(sample.store, tried, columns=["trainable"])["trainable"].numpy()][:_ARTICLES]
    rows = rows if len(rows) else tried[:_ARTICLES]
    batch = jl.take(sample.store, rows)
    for row, name, document in zip(rows, batch["id"], scored_documents(batch, sample.predict(rows)), strict=True):
        chosen = selection.numbers(document)
        reference = [(shortened(line, _LONGEST_SENTENCE), 0) for line in document.reference.splitlines()]
        yield MarkedText(
            title=f"Article {name or row + 1}",
            note=f"The summary is marked. The model scored {len(document.scores):,} of the article's "
            f"{len(document.sentences):,} sentences.",
            texts={"Text": list(_marked(document, chosen)), "Reference": reference[:_MOST_SENTENCES]},
        )


def _marked(document: Scored, chosen: list[int]) -> Iterator[tuple[str, float]]:
    """An article's sentences, with 1 for the chosen ones. Of a long article, only the beginning and those."""
    numbers = range(len(document.sentences))
    for shown, stretch in groupby(numbers, lambda number: number < _MOST_SENTENCES or number in chosen):
        if shown:
            for number in stretch:
                yield shortened(document.sentences[number], _LONGEST_SENTENCE), int(number in chosen)
        else:
            yield "[…]", 0


class SummaryForm(OnnxForm):
    """The model for ONNX, on padded windows and sentences."""

    files = (ENCODER, _SELECTION)

    def __init__(self, task: Summarisation) -> None:
        preprocessor, self._options = task.preprocessor, task.options
        config, windowing = preprocessor.encoder.config, preprocessor.windowing
        self._vocabulary, self._windowing = config.vocab_size, windowing
        self._padding = getattr(config, "pad_token_id", None) or 0
        self.inputs = inputs = [
            Port("input_ids", "int64", _TOKENS, "The windows of all documents.", f"{self._padding}, on the right"),
            Port("attention_mask", "int64", _TOKENS, "1 on real tokens.", padding="0"),
        ]
        if has_intervals(config, self._options):
            inputs.append(
                Port("token_type_ids", "int64", _TOKENS, "0 and 1 in turn, for the sentences of a window.", "0")
            )
        inputs += [
            Port("sentence_window", "int64", _SENTENCES, "The window that holds each sentence.", padding="0"),
            Port("sentence_start", "int64", _SENTENCES, "Where it starts in its window.", padding="0"),
            Port("sentence_length", "int64", _SENTENCES, "Its tokens, markers included.", padding="0, on the right"),
        ]
        if self._options.cues == "all":
            inputs.append(Port("cues", "float32", (*_SENTENCES, CUES), "How its words recur.", "0"))
        self.outputs = outputs = [Port("scores", "float32", _SENTENCES, "A logit for each sentence.", "any number")]
        if preprocessor.with_words:
            inputs.append(Port("word_cues", "float32", (*_TOKENS, WORD_CUES), "How the token's word recurs.", "0"))
            meaning = "Logits that the reference has the token's word once, twice and three times, and its pair."
            outputs.append(Port("words", "float32", (*_TOKENS, REPEATS + 1), meaning, "any number"))
        packing, selection = asdict(preprocessor.packing), task.selection
        steps = [*_STEPS, _WORD_STEP] if preprocessor.with_words else _STEPS
        names = ("language", "min_words", "max_words", "max_sentences", "lowercase", "windows")
        markers = {"max_tokens": windowing.window, "before": list(windowing.before), "after": list(windowing.after)}
        self.preprocessing = {name: packing[name] for name in names} | markers | {"steps": steps}
        self.postprocessing = {"sentences": selection.sentences, "blocking": selection.blocking, "steps": [_SELECTING]}
        if selection.reference_words:
            self.postprocessing |= {"reference_words": selection.reference_words, "steps": [_SELECTING_WHOLE]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        documents = batch["lengths"]
        sentences, windows, segments = sentences_and_windows(batch)
        owners = torch.repeat_interleave(batch["windows"].values.long())
        places = {"sentence_window": owners, "sentence_start": sentences.offsets[:-1] - windows.offsets[owners]}
        inputs = {name: self.padded(documents.with_values(values)) for name, values in places.items()}
        if "word_cues" in batch:
            inputs["word_cues"] = self.padded(windows.with_values(batch["word_cues"].values))
        if not len(windows):  # every document is empty, and the encoder needs something to read
            windows = segments = jl.Ragged.from_lengths(torch.zeros(1, dtype=torch.int64), [1])
            inputs["word_cues"] = np.zeros((1, 1, WORD_CUES), np.float32)
        return inputs | {
            "input_ids": windows.padded(self._padding),
            "attention_mask": windows.mask,
            "token_type_ids": segments.padded(),
            "sentence_length": self.padded(documents),
            "cues": self.padded(batch["cues"]),
        }

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, jl.Ragged]:
        documents, windows = batch["lengths"], sentences_and_windows(batch)[1]
        output = {"scores": documents.with_values(outputs["scores"][documents.row_ids, documents.positions])}
        if "words" in outputs:
            output["words"] = batch["tokens"].with_values(outputs["words"][windows.row_ids, windows.positions])
        return output

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        room = min(self._windowing.window, _LONGEST_SAMPLE)
        tokens = rng.integers(1, min(room, lengths[0] + 1), lengths.sum(), endpoint=lengths[0] == 0)
        by_document = np.split(tokens, np.cumsum(lengths)[:-1])
        sizes = [list(map(len, in_groups(own, int, room))) for own in by_document]
        documents = jl.Ragged.from_lengths(torch.from_numpy(tokens), lengths.tolist())
        ids = torch.from_numpy(rng.integers(self._vocabulary, size=tokens.sum()))
        counts = torch.tensor([size for own in sizes for size in own], dtype=torch.int64)
        by_token = jl.Ragged.from_lengths(ids, jl.nn.pool(documents))
        return {
            "tokens": by_token,
            "word_cues": by_token.with_values(torch.from_numpy(rng.random((len(ids), WORD_CUES), np.float32))),
            "windows": jl.Ragged.from_lengths(counts, list(map(len, sizes))),
            "lengths": documents,
            "cues": documents.with_values(torch.from_numpy(rng.uniform(-1, 1, (len(tokens), CUES))).float()),
        }

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        read = {port.name: inputs[port.name] for port in self.inputs if port.shape == _TOKENS}
        if model.encoder.config.model_type == "xlnet":  # the exporter fails on its 1.0 - mask, unless that is a float
            read["attention_mask"] = read["attention_mask"].float()
        states = model.encoder(**read).last_hidden_state
        vectors = self._sentence_vectors(states, inputs)
        places = torch.arange(vectors.shape[1])
        mask = (inputs["sentence_length"] > 0) | (places == 0)  # a head needs a sentence, even in an empty document
        if isinstance(model.head, LstmHead):
            scores = model.head.scores(vectors, self._lstm(model.head.lstm, vectors, mask.long().sum(1)))
        else:
            scores = model.head(vectors, mask)
        cues = inputs["cues"] if "cues" in inputs else scores.new_zeros(*scores.shape, CUES)
        words = () if model.word_head is None else (model.word_head(states, inputs["word_cues"]),)
        return model.add_cues(scores, places.expand_as(scores), cues), *words

    def _sentence_vectors(self, states: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The model pools sentences that follow one another. These inputs can place a sentence anywhere."""
        window, start, length = (inputs[f"sentence_{name}"] for name in ("window", "start", "length"))
        first = window * states.shape[1] + start
        last = first + (length - 1).clamp(min=0)

        def at(values: Tensor, places: Tensor) -> Tensor:
            return torch.nn.functional.embedding(places, values.flatten(0, 1))

        if self._options.pooling == "marker":
            return at(states, last if self._windowing.marker_last else first)
        # A sentence's sum is the difference of two running sums. Centring keeps those small, and so precise.
        centres = states.mean(1, keepdim=True)
        running = (states - centres).cumsum(1)
        sums = at(running, last) - at(running, first) + at(states - centres, first)
        return sums / length.clamp(min=1)[..., None] + at(centres, window)
