"""Regression and ranking metrics, accumulators, torchmetrics, and mistakes that show before the first step."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import BCE, Net, adam, sgd

import jagline as jl

HOW = {"optimizer": sgd, "batch_size": 20}


def scores_of(outputs, targets, metrics):
    return jl.evaluate(nn.Identity(), TensorDataset(outputs, targets), metrics=metrics, batch_size=7)


def test_errors_and_ranks_equal_scikit_learns():
    from sklearn import metrics as sklearn  # here, since workers import this module

    torch.manual_seed(0)
    scores, true = torch.randn(50, 12), torch.randint(12, (50,))
    relevant = np.eye(12)[true]
    assert scores_of(scores, true, ["hr@3", "ndcg@3", "mrr"]) == pytest.approx(
        {
            "hr@3": sklearn.top_k_accuracy_score(true, scores, k=3, labels=range(12)),
            "ndcg@3": sklearn.ndcg_score(relevant, scores, k=3),
            "mrr": sklearn.label_ranking_average_precision_score(relevant, scores),
        }
    )
    assert scores_of(scores[:, :1], scores[:, 1], {"squared": "mse", "mae": "mae"}) == pytest.approx(
        {
            "squared": sklearn.mean_squared_error(scores[:, 1], scores[:, 0]),
            "mae": sklearn.mean_absolute_error(scores[:, 1], scores[:, 0]),
        }
    )
    assert scores_of(scores * 0, true, ["hr@3", "mrr"]) == pytest.approx({"hr@3": 0, "mrr": 1 / 12})


class RowsInOrder:
    def reset(self):
        self.numbers = []

    def update(self, output, batch):
        self.numbers += batch["number"].tolist()

    def compute(self):
        return float(self.numbers == list(range(61)))


@pytest.mark.parametrize("workers", [1, 2])
def test_accumulators_and_torchmetrics_see_every_row_once(tmp_path, train, valid, workers):
    import torchmetrics

    def inside_a_function(outputs, columns):
        metric = torchmetrics.AUROC("binary")
        metric.update(outputs.sigmoid(), columns["label"].long())
        return metric.compute()

    metrics = [torchmetrics.classification.BinaryHingeLoss(), "auc", torchmetrics.AUROC("binary"), RowsInOrder()]
    how = {"valid": valid, "epochs": 3, "workers": workers, "metrics": [*metrics, inside_a_function]}
    run = jl.fit(
        Net(), nn.BCELoss(), train, forward=lambda model, batch: model(batch).sigmoid(), out=tmp_path, **how, **HOW
    )
    for line in run.history:
        assert [line["valid_binary_auroc"], line["valid_inside_a_function"]] == pytest.approx([line["valid_auc"]] * 2)
        assert line["valid_rows_in_order"] == 1
    assert run.metrics["binary_hinge_loss"] == min(line["valid_binary_hinge_loss"] for line in run.history)


def test_metrics_take_logits_that_are_padded_by_the_batch():
    def collate(lengths):
        labels = nn.utils.rnn.pad_sequence([torch.arange(n) % 2 for n in lengths], True, -100)
        return {"x": torch.ones((*labels.shape, 2)).cumsum(2), "labels": labels}

    def real_tokens(outputs, columns):
        assert outputs["logits"].shape == (5, 9, 2)
        return (columns["labels"] != -100).sum()

    how = {"forward": lambda model, batch: {"logits": batch["x"], "cache": object()}, "target": "labels"}
    loader = DataLoader([1, 2, 9, 4, 4], 2, collate_fn=collate)
    assert jl.evaluate(nn.Identity(), loader, metrics=["accuracy", real_tokens], **how) == {
        "accuracy": 9 / 20,
        "real_tokens": 20,
    }


@pytest.mark.parametrize("workers", [1, 2])
def test_a_mistake_in_validation_shows_before_the_first_step(tmp_path, train, valid, workers):
    how = HOW | {
        "out": tmp_path,
        "valid": valid,
        "workers": workers,
        "callbacks": lambda event: (tmp_path / "stepped").touch(),
    }
    with pytest.raises(jl.JaglineError, match="column 'lable'"):
        jl.fit(Net(), BCE, train, metrics=lambda outputs, columns: columns["lable"], **how)
    assert not (tmp_path / "stepped").exists()


def test_a_metric_that_needs_more_than_one_batch_is_no_mistake(tmp_path, train, valid):
    run = jl.fit(Net(), BCE, train, out=tmp_path, valid=valid, metrics=lambda outputs, columns: outputs[60], **HOW)
    assert run.finished


@pytest.mark.parametrize("name", ["bpc", "fid", "mine", "incorrect_share", "one_minus_auc"])
def test_a_scores_direction_is_known_or_the_loss_picks_the_model(tmp_path, train, valid, capsys, name):
    metrics = {name: lambda outputs, columns: 1 / outputs.std()}
    run = jl.fit(Net(), BCE, train, out=tmp_path, valid=valid, metrics=metrics, epochs=3, **HOW)
    picking = name if name in ("bpc", "fid") else "loss"
    assert run.metrics[picking] == min(line[f"valid_{picking}"] for line in run.history)
    assert capsys.readouterr().err.count("the validation loss picks the best model") == (picking == "loss")


def test_a_best_score_of_unknown_direction_is_refused_before_training(tmp_path, train, valid):
    how = HOW | {"out": tmp_path, "valid": valid, "metrics": {"mine": lambda outputs, columns: outputs.std()}}
    steps = []
    with pytest.raises(jl.JaglineError, match="higher or a lower mine is better; add direction="):
        jl.fit(Net(), BCE, train, validation=jl.Validation(best="mine"), callbacks=steps.append, **how)
    assert not steps
    run = jl.fit(Net(), BCE, train, validation=jl.Validation(best="mine", direction="min"), epochs=3, **how)
    assert run.metrics["mine"] == min(line["valid_mine"] for line in run.history)


def test_metrics_without_validation_data_and_a_short_name_are_explained(tmp_path, train, capsys):
    jl.fit(Net(), BCE, train, out=tmp_path, metrics="auc", **HOW)
    assert "pass valid=" in capsys.readouterr().err
    with pytest.raises(jl.JaglineError, match="did you mean '?accuracy"):
        jl.fit(Net(), BCE, train, out=tmp_path, metrics="acc", **HOW)


def test_a_mistake_in_a_metric_keeps_the_training_before_it(tmp_path, train, valid, capsys):
    options = {"out": tmp_path, "optimizer": adam, "batch_size": 20, "valid": valid, "metrics": "auc"}

    def wrong_on_the_whole_set(outputs, columns):
        return {"AUC" if len(outputs) == 20 else "auc": 1}

    with pytest.raises(jl.JaglineError, match="no score named 'AUC'"):
        jl.fit(Net(), BCE, train, validation=jl.Validation(best="AUC"), **options | {"metrics": wrong_on_the_whole_set})
    assert jl.fit(Net(), BCE, train, **options).metrics["auc"] > 0.5
    assert "resumed from step 6" in capsys.readouterr().err
    assert jl.fit(Net(), BCE, train, **options).finished


@pytest.mark.parametrize(("name", "kept"), [("referral_auc", 2), ("word_error_rate", 1), ("top5_err", 1), ("mse", 1)])
def test_a_scores_direction_follows_whole_words_of_its_name(tmp_path, train, valid, name, kept):
    values = iter([1, 2])
    run = jl.fit(
        Net(),
        BCE,
        train,
        out=tmp_path,
        optimizer=sgd,
        batch_size=99,
        epochs=2,
        valid=valid,
        metrics=lambda *_: {name: next(values), "none": math.nan},
    )
    assert run.metrics[name] == kept
    assert json.loads((tmp_path / "summary.json").read_text())["metrics"]["none"] is None
