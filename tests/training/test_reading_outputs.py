"""How metrics and `predict` read a model's outputs: their scale, their axes and their padding."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from toys import sgd

import jagline as jl

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
BINARY, CLASSES = (X[:, 0] > 0).float(), X[:, :3].argmax(1)
DECISIONS = ["accuracy", "f1", "logloss"]


def layer(outputs):
    torch.manual_seed(0)
    return nn.Linear(4, outputs)


def scores(model, x, y, metrics, batch_size=16, **options):
    found = jl.evaluate(model, TensorDataset(x, y), metrics=metrics, batch_size=batch_size, **options)
    return {name: value for name, value in found.items() if name != "loss"}


def true_scores(probabilities, labels):
    probabilities = probabilities.detach()
    chosen, average = (probabilities > 0.5, "binary") if probabilities.ndim == 1 else (probabilities.argmax(1), "macro")
    return pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(labels, chosen),
            "f1": sklearn.f1_score(labels, chosen, average=average),
            "logloss": sklearn.log_loss(labels, probabilities),
        },
        rel=1e-4,
    )


def bce(output, y):
    return F.binary_cross_entropy(output, y, reduction="none")


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (torch.sigmoid, None),
        (torch.sigmoid, nn.MSELoss()),
        (torch.sigmoid, nn.BCEWithLogitsLoss()),
        (lambda z: torch.stack([z.sigmoid()] * 2).mean(0).clamp(1e-9, 1), None),
        (lambda z: torch.stack([z * 0, z], 1).softmax(1)[:, 1], None),
        (F.logsigmoid, None),
        (lambda z: 1 / (1 + torch.exp(-z)), bce),
    ],
)
def test_binary_probabilities_are_read_as_such_under_any_loss(ending, loss):
    model = layer(1)
    found = scores(model, X, BINARY, DECISIONS, loss=loss, forward=lambda model, batch: ending(model(batch.x)[:, 0]))
    assert found == true_scores(model(X)[:, 0].sigmoid(), BINARY)


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Identity()])
@pytest.mark.parametrize("one_hot", [False, True])
def test_classes_are_read_from_logits_or_a_softmax(ending, one_hot):
    def loss(output, y):
        return F.cross_entropy(output, y, reduction="none")

    labels, expected = F.one_hot(CLASSES).float() if one_hot else CLASSES, layer(3)(X).double().softmax(1)
    for given in [loss] if one_hot and isinstance(ending, nn.Identity) else [loss, None]:
        assert scores(nn.Sequential(layer(3), ending), X, labels, DECISIONS, loss=given) == true_scores(
            expected, CLASSES
        )


def test_logits_between_0_and_1_stay_logits():
    model = nn.Sequential(nn.Sigmoid(), layer(1))
    nn.init.constant_(model[1].weight, 0.2), nn.init.zeros_(model[1].bias)
    assert scores(model, X, BINARY, DECISIONS) == true_scores(model(X)[:, 0].sigmoid(), BINARY)
    given = torch.cat([X[:-1, 0].sigmoid(), torch.tensor([1.5])])  # only the last batch shows that these are logits
    assert scores(nn.Identity(), given, BINARY, DECISIONS) == true_scores(given.sigmoid(), BINARY)


def test_torchmetrics_do_not_take_a_batch_of_small_logits_for_probabilities():
    import torchmetrics

    for model in (layer(1), nn.Sequential(layer(1), nn.Sigmoid())):
        found = scores(model, X, BINARY, {"accuracy": torchmetrics.Accuracy("binary")}, batch_size=1)
        assert found["accuracy"] == pytest.approx(sklearn.accuracy_score(BINARY, layer(1)(X) > 0))


def test_sigmoids_that_sum_to_one_stay_separate_labels():
    labels = F.one_hot(CLASSES).float()
    outputs = 20 * F.one_hot(X[:, 1:].argmax(1)) - 10.0
    assert scores(nn.Sigmoid(), outputs, labels, DECISIONS) == true_scores(
        outputs.sigmoid().flatten(), labels.flatten()
    )


def test_outputs_of_unknown_scale_are_refused_with_remedies_that_work():
    given = X[:, 0].sigmoid()
    with pytest.raises(jl.JaglineError, match="as probabilities or as logits"):
        scores(nn.Identity(), given, BINARY, DECISIONS)
    assert scores(nn.Identity(), given, BINARY, DECISIONS, loss=nn.BCELoss()) == true_scores(given, BINARY)
    for remedy in ({"loss": nn.BCEWithLogitsLoss()}, {"forward": lambda model, batch: {"logits": batch.x}}):
        assert scores(nn.Identity(), given, BINARY, DECISIONS, **remedy) == true_scores(given.sigmoid(), BINARY)


def test_the_best_epoch_of_a_sigmoid_model_is_kept(tmp_path):
    model, loader = nn.Sequential(layer(1), nn.Sigmoid(), nn.Flatten(0)), DataLoader(TensorDataset(X, BINARY), 8)
    run = jl.fit(model, bce, loader, valid=loader, metrics=DECISIONS, out=tmp_path, optimizer=sgd, epochs=5)
    assert {name: run.metrics[name] for name in DECISIONS} == true_scores(model(X), BINARY)
    assert run.metrics["accuracy"] > run.history[0]["valid_accuracy"]


class Counting(nn.Module):
    """A perfect causal model of sequences that count upwards. It shifts its labels as transformers' models do."""

    def forward(self, input_ids, labels=None):
        logits = 9.0 * F.one_hot((input_ids + 1) % 6, 6)
        if labels is None:
            return {"logits": logits}
        shifted = F.pad(labels, (0, 1), value=-100)[:, 1:]
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), shifted.flatten())}


@pytest.mark.parametrize("length", [5, 6])
def test_a_causal_model_is_scored_on_the_next_label(length):
    import torchmetrics

    ids = (torch.arange(7)[:, None] + torch.arange(length)) % 6
    rows = [{"input_ids": row, "labels": row.where(torch.arange(length) > 1, -100)} for row in ids]
    how = {"target": "labels", "batch_size": 4}
    metrics = {
        "accuracy": "accuracy",
        "theirs": torchmetrics.Accuracy("multiclass", num_classes=6, ignore_index=-100),
        "perplexity": torchmetrics.text.Perplexity(ignore_index=-100),
    }
    found = jl.evaluate(Counting(), rows, forward=lambda model, batch: model(**batch), metrics=metrics, **how)
    assert found == pytest.approx(dict.fromkeys(metrics, 1), abs=1e-3)
    with pytest.raises(jl.JaglineError, match="give the model its labels|may be on axis 1"):
        jl.evaluate(Counting(), rows, forward=lambda model, batch: model(batch["input_ids"]), metrics="f1", **how)


@pytest.mark.parametrize("positions", [3, 4, 5])
def test_the_loss_shows_where_the_classes_are(positions):
    labels = torch.randint(3, (8, positions), generator=torch.Generator().manual_seed(0))
    last = F.one_hot(labels, 3) * 9.0

    def accuracy(outputs, arrange, **options):
        def loss(output, y):
            return F.cross_entropy(arrange(output), y, reduction="none", **options)

        return scores(nn.Identity(), outputs, labels, "accuracy", loss=loss, batch_size=4)["accuracy"]

    assert accuracy(last.movedim(2, 1), lambda output: output) == 1
    assert accuracy(last, lambda output: output.movedim(2, 1)) == 1
    with pytest.raises(jl.JaglineError, match="passes over labels of 0"):
        accuracy(last, lambda output: output.movedim(2, 1), ignore_index=0)
    with pytest.raises(jl.JaglineError, match="time-major|do not fit"):
        scores(
            nn.Identity(),
            last,
            labels,
            "accuracy",
            forward=lambda model, batch: batch.x.transpose(0, 1),
            loss=lambda output, y: F.cross_entropy(output.permute(1, 2, 0), y, reduction="none"),
            batch_size=4,
        )


def test_a_loss_modules_ignore_index_is_left_out():
    outputs, labels = torch.eye(3)[[1, 1, 2, 2]] * 9, torch.tensor([0, 1, 2, 1])
    found = scores(nn.Identity(), outputs, labels, "accuracy", loss=nn.CrossEntropyLoss(ignore_index=0))
    assert found == {"accuracy": 2 / 3}


def test_targets_of_minus_100_are_padding_unless_they_are_values():
    metrics, kept = [*DECISIONS, "auc", "mse", "mae"], torch.arange(40) % 3 > 0
    padded = scores(nn.Identity(), X[:, 1], BINARY.where(kept, -100), metrics)
    assert padded == pytest.approx(scores(nn.Identity(), X[kept, 1], BINARY[kept], metrics))
    assert scores(nn.Identity(), torch.zeros(3), torch.tensor([-100.0, -80, 0]), "mae", batch_size=1) == {"mae": 60}


def test_chosen_classes_are_compared_with_the_labels():
    chosen = X[:, 1:].argmax(1)
    assert scores(nn.Identity(), chosen, CLASSES, "accuracy") == {"accuracy": sklearn.accuracy_score(CLASSES, chosen)}
    with pytest.raises(jl.JaglineError, match="a score for each class"):
        scores(nn.Identity(), chosen, CLASSES, "f1")


def test_targets_with_their_axes_in_another_order_are_an_error():
    import torchmetrics

    outputs, targets = torch.zeros(5, 2, 3), torch.zeros(5, 3, 2)
    for metric in ("mse", "accuracy"):
        with pytest.raises(jl.JaglineError, match="do not fit"):
            scores(nn.Identity(), outputs, targets, metric)
    with pytest.raises(RuntimeError, match="same shape"):
        scores(nn.Identity(), outputs, targets, torchmetrics.MeanSquaredError())


def time_major(model, batch):
    return getattr(batch, "x", batch).transpose(0, 1)


@pytest.mark.parametrize(("rows", "positions"), [(32, 5), (32, 8), (30, 8), (29, 5), (8, 8)])
def test_time_major_outputs_are_refused_wherever_batches_are_joined(tmp_path, rows, positions):
    x = torch.randn(rows, positions, 4)
    loader, remedy = DataLoader(TensorDataset(x, torch.zeros(rows)), 8), r"output\.movedim\(1, 0\)"
    with pytest.raises(jl.JaglineError, match=remedy):
        jl.predict(nn.Identity(), loader, forward=time_major)
    with pytest.raises(jl.JaglineError, match=remedy):
        jl.evaluate(nn.Identity(), loader, forward=time_major, metrics=lambda outputs, columns: 0)
    with pytest.raises(jl.JaglineError, match=remedy):
        jl.fit(
            layer(1),
            lambda output, batch: output**2,
            loader,
            forward=lambda model, batch: model(time_major(model, batch)),
            valid=loader,
            validation=jl.Validation(write_predictions=True),
            out=tmp_path,
            optimizer=sgd,
        )
    assert torch.equal(jl.predict(nn.Identity(), loader, forward=lambda m, b: time_major(m, b).movedim(1, 0)), x)


@pytest.mark.parametrize("reduce", [torch.flatten, torch.mean, lambda x: x.mean(0), lambda x: (x, x[:1])])
def test_predict_refuses_another_number_of_results_than_rows(reduce):
    with pytest.raises(jl.JaglineError, match="one result for each row"):
        jl.predict(nn.Identity(), DataLoader(X, 8), forward=lambda model, batch: reduce(batch))


def test_predict_pads_generated_ids():
    def generate(model, batch):
        return batch[:, None].expand(-1, int(batch.max()))

    found = jl.predict(nn.Identity(), DataLoader(torch.tensor([1, 1, 3]), 2), forward=generate)
    assert found.tolist() == [[1, -100, -100], [1, -100, -100], [3, 3, 3]]


def test_predict_gives_a_result_for_each_entry_of_a_list_column(train):
    found = jl.predict(nn.Identity(), train, forward=lambda model, batch: batch["ids"].values, batch_size=10)
    assert torch.equal(found, jl.take(train, range(len(train)))["ids"].values)


class Echo(nn.Module):
    def forward(self, batch):
        return batch["logits"]


@pytest.mark.parametrize("one_hot", [False, True])
def test_metrics_follow_a_class_losss_layout(one_hot):
    torch.manual_seed(0)
    logits, classes = torch.randn(20, 3, 3), torch.randint(3, (20, 3))
    labels = functional.one_hot(classes).movedim(-1, 1).float() if one_hot else classes
    rows = [{"logits": row, "label": label} for row, label in zip(logits, labels, strict=True)]
    scores = jl.evaluate(Echo(), rows, loss=nn.CrossEntropyLoss(), metrics=["accuracy", "logloss"])
    assert scores["accuracy"] == pytest.approx((logits.argmax(1) == classes).float().mean().item())
    assert scores["logloss"] == pytest.approx(scores["loss"])


def test_several_outputs_in_a_list_are_not_taken_for_rows(train):
    class Heads(nn.Module):
        def forward(self, batch):
            return [batch["x"], batch["label"]]

    with pytest.raises(jl.JaglineError, match="as a tuple"):
        jl.predict(Heads(), train)


def test_predict_can_yield_each_batch_as_it_is_asked_for():
    model, rows, seen = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), torch.randn(100, 3), []
    data, how = (
        torch.utils.data.Subset(rows, range(100)),
        {"forward": lambda model, batch: model(batch), "batch_size": 3},
    )
    whole = jl.predict(model, data, **how)
    model.register_forward_hook(lambda *_: seen.append(1))
    first = next(batches := jl.predict(model, data, batches=True, **how))
    assert len(seen) < 12 and model.training and torch.is_grad_enabled()
    assert torch.equal(torch.cat([first, *batches]), whole)
    with pytest.raises(jl.JaglineError, match="has its rows on axis 1"):
        next(jl.predict(model, data, batches=True, batch_size=3, forward=lambda model, batch: model(batch).T))
