"""Metrics against scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn

import jagline as jl


class Echo(nn.Module):
    def forward(self, batch):
        return batch["logits"]


def scores_of(logits, labels, metrics, **columns):
    rows = [
        {"logits": logits[row], "label": labels[row]} | {name: values[row] for name, values in columns.items()}
        for row in range(len(labels))
    ]
    return jl.evaluate(Echo(), rows, metrics=metrics, batch_size=37)


@pytest.mark.parametrize("seed", range(5))
def test_binary_metrics_with_ties_and_groups(seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=300)
    logits, users = (generator.normal(size=300) + labels).round(seed % 2), generator.integers(60, size=300)
    mixed = [users == user for user in np.unique(users) if len(set(labels[users == user])) == 2]
    each = [reference.roc_auc_score(labels[rows], logits[rows]) for rows in mixed]
    assert scores_of(
        logits, labels, ["auc", "logloss", "accuracy", "f1", "gauc:user"], user=users.astype(str)
    ) == pytest.approx(
        {
            "auc": reference.roc_auc_score(labels, logits),
            "logloss": reference.log_loss(labels, 1 / (1 + np.exp(-logits))),
            "accuracy": reference.accuracy_score(labels, logits > 0),
            "f1": reference.f1_score(labels, logits > 0),
            "gauc": np.average(each, weights=[rows.sum() for rows in mixed]),
        },
        abs=1e-12,
    )


@pytest.mark.parametrize("classes", [2, 5])
def test_metrics_over_classes(classes):
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(classes, size=200), generator.normal(size=(200, classes))
    assert scores_of(logits, labels, ["logloss", "accuracy", "f1"]) == pytest.approx(
        {
            "logloss": reference.log_loss(labels, torch.tensor(logits).softmax(1)),
            "accuracy": reference.accuracy_score(labels, logits.argmax(1)),
            "f1": reference.f1_score(labels, logits.argmax(1), average="binary" if classes == 2 else "macro"),
        }
    )


def test_f1_over_several_labels_is_the_micro_average():
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(2, size=(90, 4)), generator.normal(size=(90, 4))
    assert scores_of(logits, labels, "f1")["f1"] == pytest.approx(
        reference.f1_score(labels, logits > 0, average="micro")
    )


def test_auc_is_nan_for_one_class_or_nan_outputs():
    assert math.isnan(scores_of(np.arange(4.0), np.ones(4), "auc")["auc"])
    assert math.isnan(scores_of(np.array([0, math.nan, 1]), np.array([0, 1, 1]), "auc")["auc"])


def test_a_model_under_bce_loss_gives_probabilities():
    rows = [{"logits": probability, "label": label} for probability, label in [(0.2, 0), (0.4, 1), (0.9, 1)]]
    scores = jl.evaluate(Echo(), rows, loss=nn.BCELoss(), metrics=["accuracy", "logloss"])
    assert scores["accuracy"] == pytest.approx(2 / 3)
    assert scores["logloss"] == pytest.approx(scores["loss"])
