"""The task: scores for a document's sentences, and the summary that they choose."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import Any

import pyarrow as pa
from torch import nn

import jagline as jl
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.recipes import Data, Setup, Splits, Task
from jagline.recipes.bertsum._model import LOSSES, SCORING_BATCH, SentenceScorer, parameter_groups, training_defaults
from jagline.recipes.bertsum._options import Options
from jagline.recipes.bertsum._packing import MODEL_COLUMNS, VERSION, report_gaps
from jagline.recipes.bertsum._rouge import Scored, choose_count, rouge_for, scored_documents, summaries
from jagline.recipes.bertsum._sentence_count import choose_and_save_count, saved_count
from jagline.recipes.bertsum._splits import for_training, require_summaries, with_summaries


class Summarisation(Task):
    """For a trained run, `count` is the number of sentences in a summary."""

    schema = pa.schema({"id": pa.string(), "summary": pa.string()})
    batch_size = SCORING_BATCH

    def __init__(self, preprocessor: Any, options: Any, run: jl.Run | None = None, scoring: Any = None) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.blocking = options.blocking == "trigram"
        self._language = preprocessor.packing.language
        if run is not None:
            self.count = scoring.sentences or options.sentences or saved_count(run)
            self.blocking = (scoring.blocking or options.blocking) == "trigram"

    def build_model(self, *, pretrained: bool = False) -> nn.Module:
        network = self.preprocessor.encoder.model(pretrained=pretrained)
        return SentenceScorer(network, self.options, marker_last=self.preprocessor.layout.marker_last)

    def setup(self, splits: Splits, data: Data) -> Setup:
        options, packing = self.options, self.preprocessor.packing
        train = for_training(splits.train, packing, ", ".join(data.train))
        width = self.preprocessor.encoder.config.hidden_size
        finish = partial(
            choose_and_save_count, splits=splits, language=self._language, blocking=self.blocking, device=data.device
        )
        return Setup(
            # An earlier run's weights replace the published ones, which then need not be fetched.
            build_model=partial(self.build_model, pretrained=data.resumed is None and data.init is None),
            loss=LOSSES[options.targets],
            train=train,
            valid=splits.valid,
            test=splits.test,
            metrics=[partial(_validation_scores, options=options, language=self._language)],
            batching=jl.Batching(
                columns=[*MODEL_COLUMNS, options.targets], length_column="tokens", group_by_length=True
            ),
            defaults=training_defaults(train, options, width),
            settings={"version": VERSION, "encoder": self.preprocessor.encoder_name, "packing": asdict(packing)},
            parameter_groups=partial(parameter_groups, options=options, width=width),
            finish=None if options.sentences else finish,
        )

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        store = encoded.store
        if isinstance(store, jl.Store) and store.path.parent == scorer.run.path:
            # The run's own test split was packed in training, and --windows or --max-sentences ask for other rows.
            store = scorer.encode(store, labelled=True).store
        require_summaries(store, "the input")
        store, rouge = with_summaries(store), rouge_for(self._language)
        totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for batch, documents in _scored_batches(scorer, Encoded(store)):
            references = [document.reference for document in documents]
            for system, chosen in self._model_and_baselines(documents, batch["oracle"].tolist()).items():
                for name, mean in rouge.mean(references, chosen).items():
                    totals[system][name] += mean * len(batch) / len(store)
        scores = {system: dict(means) for system, means in totals.items()}
        return {"rows": len(store)} | scores.pop("model") | {"sentences": self.count, "baselines": scores}

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        report_gaps(encoded.store, "empty", "cut")
        for batch, documents in _scored_batches(scorer, encoded):
            chosen = summaries(documents, self.count, blocking=self.blocking)
            yield {"id": batch["id"], "summary": pa.array(map("\n".join, chosen), pa.string())}

    def _model_and_baselines(self, documents: list[Scored], oracles: list[list[bool]]) -> dict[str, list[list[str]]]:
        systems = {"model": summaries(documents, self.count, blocking=self.blocking)}
        for count in sorted({1, 2, 3, self.count}):
            systems[f"lead-{count}"] = [document.text(document.eligible[:count]) for document in documents]
        systems["oracle"] = [
            document.text(list(compress(document.eligible, taken)))
            for document, taken in zip(documents, oracles, strict=True)
        ]
        return systems


def _scored_batches(scorer: Scorer, encoded: Encoded) -> Iterator[tuple[pa.RecordBatch, list[Scored]]]:
    """Each batch, with its documents and their scores."""
    return ((batch, list(scored_documents(batch, scores))) for batch, scores in scorer.stream(encoded))


def _validation_scores(
    scores: jl.Ragged, columns: Mapping[str, Any], options: Options, language: str
) -> dict[str, float]:
    """The loss is first, so it picks the best model: ROUGE on a few hundred documents is too noisy for that."""
    documents, rouge = list(scored_documents(columns, scores)), rouge_for(language)
    blocking = options.blocking == "trigram"
    count = options.sentences or choose_count(documents, rouge, blocking=blocking)[0]
    chosen = summaries(documents, count, blocking=blocking)
    loss = LOSSES[options.targets](scores, columns).mean().item()
    return {"loss": loss} | rouge.mean((document.reference for document in documents), chosen) | {"sentences": count}
