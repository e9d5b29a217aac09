"""A loss gives the plain loop's update over the whole batch, on any slices and workers, or is refused."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from ported import CLASSES, INPUTS, LABELS, batches, by_fit, by_hand, descent, distance, perceptron
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from toys import Net, assert_close, sgd

import jagline as jl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LATE_PADDING = LABELS.where((torch.arange(60) < 30) | (torch.arange(60) % 12 > 4), -100)
WEIGHTS = torch.tensor([1.0, 4.0, 0.2])
CUTS = [{}, {"slices": 3}]


class Focal(nn.CrossEntropyLoss):
    def forward(self, input, target):
        losses = functional.cross_entropy(input, target, reduction="none")
        return (losses * (1 - torch.exp(-losses)).square()).mean()


class RootMeanSquare(nn.MSELoss):
    def forward(self, input, target):
        return torch.sqrt(super().forward(input, target))


def doubled_by_a_hook():
    loss = nn.CrossEntropyLoss()
    loss.register_forward_hook(lambda module, inputs, output: output.square())
    return loss


def dice(output, y):
    chances, truth = output.softmax(1), functional.one_hot(y, CLASSES)
    return 1 - (2 * (chances * truth).sum(0) / (chances + truth).sum(0)).mean()


def in_batch(output, y, reduction="mean"):
    return functional.cross_entropy(output @ output.T, torch.arange(len(y)), reduction=reduction)


@pytest.mark.parametrize("cut", CUTS, ids=str)
@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (Focal(), LABELS),
        (RootMeanSquare(), INPUTS[:, :CLASSES]),
        (doubled_by_a_hook(), LABELS),
        (nn.CrossEntropyLoss(reduction="sum"), LATE_PADDING),
        (nn.L1Loss(reduction="sum"), INPUTS[:, :CLASSES]),
        (partial(functional.cross_entropy, reduction="sum"), LABELS),
        (partial(functional.cross_entropy, weight=WEIGHTS), LABELS),
        (functional.cross_entropy, LATE_PADDING),
        (dice, LABELS),
        (in_batch, LABELS),
    ],
)
def test_one_number_is_the_whole_batchs(tmp_path, loss, labels, cut):
    data, first = batches(labels=labels), batches(INPUTS[:12], labels[:12])
    assert distance(by_fit(tmp_path, perceptron(), loss, data, **cut), by_hand(perceptron(), loss, data)) < 1e-5
    expected = loss(perceptron()(INPUTS[:12]), labels[:12]).item()
    assert jl.evaluate(perceptron(), first, loss=loss)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", [partial(functional.cross_entropy, reduction="sum"), dice])
def test_one_number_is_the_whole_batchs_on_two_workers(tmp_path, loss):
    assert distance(by_fit(tmp_path, perceptron(), loss, workers=2), by_hand(perceptron(), loss)) < 1e-5


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_unreduced_losses_that_compare_rows_or_have_padding(tmp_path, cut):
    ours = by_fit(tmp_path / "rows", perceptron(), partial(in_batch, reduction="none"), **cut)
    assert distance(ours, by_hand(perceptron(), in_batch)) < 1e-5
    data, unreduced = batches(labels=LATE_PADDING), partial(functional.cross_entropy, reduction="none")
    assert (
        distance(by_fit(tmp_path / "padding", perceptron(), unreduced, data, **cut), by_hand(perceptron(), data=data))
        < 1e-5
    )


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_a_term_named_loss_is_the_total_and_its_parts_are_logged(tmp_path, cut):
    def terms(output, y, total="loss"):
        fit, size = functional.cross_entropy(output, y), output.square().mean()
        return {total: fit + 0.3 * size, "fit": fit}

    ours = by_fit(tmp_path / "run", perceptron(), terms, **cut)
    assert distance(ours, by_hand(perceptron(), lambda output, y: terms(output, y)["loss"])) < 1e-5
    line = jl.Run(tmp_path / "run").history[-1]
    assert line["fit"] < line["loss"]
    with pytest.raises(jl.JaglineError, match="'all' already includes 'fit'. Name the total 'loss'"):
        by_fit(tmp_path / "other", perceptron(), partial(terms, total="all"), **cut)


@dataclass
class Tagged:
    loss: torch.Tensor
    logits: torch.Tensor


class Tagger(nn.Module):
    """It computes its own loss, as Hugging Face models do."""

    def __init__(self, reduce):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.reduce = nn.Embedding(20, CLASSES), reduce
        self.head = nn.Linear(CLASSES, CLASSES)

    def forward(self, batch):
        logits = self.head(self.words(batch["words"]))
        return Tagged(self.reduce(logits.flatten(0, 1), batch["labels"].flatten()), logits)


def padded(texts):
    labels = pad_sequence([text % CLASSES for text in texts], batch_first=True, padding_value=-100)
    return {"words": pad_sequence(texts, batch_first=True), "labels": labels}


def texts():
    """The first batch has no padding, so its slices cannot tell a mean over tokens from a mean over rows."""
    return DataLoader(
        [torch.arange(4 if row < 12 else 1 + row * 7 % 9) + row % 9 for row in range(48)], 12, collate_fn=padded
    )


def masked_mean(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none").sum() / (labels >= 0).sum()


def own_loss(output, batch):
    return output.loss


def call(model, batch):
    return model(batch)


@pytest.mark.parametrize(
    ("reduce", "cut"),
    [
        (functional.cross_entropy, {"workers": 2}),
        (partial(functional.cross_entropy, weight=WEIGHTS), {"slices": 3}),
        (partial(functional.cross_entropy, reduction="sum"), {"slices": 3}),
        (masked_mean, {"slices": 3}),
        (lambda logits, labels: logits[labels >= 0].square().mean() * 2, {"slices": 3}),
    ],
)
def test_a_models_own_loss_is_weighted_by_its_count(tmp_path, reduce, cut):
    ours = by_fit(tmp_path, Tagger(reduce), own_loss, texts(), **cut)
    assert distance(ours, by_hand(Tagger(reduce), own_loss, texts(), forward=call)) < 1e-5


def test_outputs_that_stop_being_joinable_fall_back_to_counts(tmp_path):
    def loss(output, batch):
        return functional.cross_entropy(output.logits.transpose(1, 2), batch["labels"])

    ours = by_fit(tmp_path, Tagger(masked_mean), loss, texts(), slices=3)
    assert distance(ours, by_hand(Tagger(masked_mean), loss, texts(), forward=call)) < 1e-5


def test_a_time_major_model_is_not_joined_by_rows(tmp_path):
    def forward(model, batch):
        return model(batch[0].view(-1, 1, 5).expand(-1, 2, 5).cumsum(1).transpose(0, 1)).flatten(0, 1)

    def loss(output, batch):
        return functional.cross_entropy(output, batch[1].repeat(2))

    ours = by_fit(tmp_path, perceptron(), loss, forward=forward, slices=3)
    assert distance(ours, by_hand(perceptron(), loss, forward=forward)) < 1e-5


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class LeavesItsPenalty(nn.Module):
    def forward(self, x):
        self.penalty = x.std()
        return x


def test_what_cannot_be_cut_is_refused_and_the_remedy_works(tmp_path):
    def with_penalty(model):
        return lambda output, y: functional.cross_entropy(output, y) + 1e-3 * model[1].penalty

    jobs = {
        "depends on the other rows": lambda: (perceptron(Centred()), functional.cross_entropy, None),
        "not a plain sum or mean": lambda: (model := perceptron(LeavesItsPenalty()), with_penalty(model), None),
        "goes through Sqrt": lambda: (Tagger(lambda *given: masked_mean(*given).sqrt()), own_loss, texts()),
    }
    for number, (cause, job) in enumerate(jobs.items()):
        with pytest.raises(jl.JaglineError, match=f"{cause}.*slices=1"):
            by_fit(tmp_path / str(number), *job(), slices=2)
        forward = call if job()[2] else None
        assert distance(by_fit(tmp_path / str(number), *job(), slices=1), by_hand(*job(), forward=forward)) < 1e-5


def test_a_target_of_another_shape_gets_torchs_error(tmp_path):
    model, data = nn.Sequential(nn.Linear(5, 6), nn.Unflatten(1, (2, 3))), batches(labels=torch.zeros(60, 3, 2))
    with pytest.raises(RuntimeError, match="must match the size"), pytest.warns(UserWarning, match="target size"):
        by_fit(tmp_path, model, nn.MSELoss(), data)


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.teacher = nn.Parameter(torch.eye(CLASSES)), perceptron(seed=5)[2:].eval()

    def forward(self, input, target):
        return functional.cross_entropy(input @ self.weight, target) + self.teacher(input.repeat(1, 3)[:, :8]).mean()


@pytest.mark.parametrize("cut", [{}, {"workers": 2}], ids=str)
def test_a_losss_own_parameters_are_trained_resumed_and_handed_back(tmp_path, cut):
    theirs, plain = Prototypes(), perceptron()
    by_hand(plain, theirs, optimizer=descent([*plain.parameters(), theirs.weight]), epochs=2)
    by_fit(tmp_path, perceptron(), Prototypes(), **cut)
    ours = Prototypes()
    assert distance(by_fit(tmp_path, perceptron(), ours, epochs=2, seed=5, **cut), plain) < 1e-5
    assert distance(ours, theirs) < 1e-5 < distance(ours, Prototypes())


def test_rows_of_a_dict_and_a_label_give_the_loss_its_label(tmp_path):
    data = DataLoader([({"x": x}, label) for x, label in zip(INPUTS, LABELS, strict=True)], 12)
    ours = by_fit(
        tmp_path, perceptron(), lambda output, y: dice(output, y), data, forward=lambda m, b: m(b["x"]), slices=2
    )
    assert distance(ours, by_hand(perceptron(), dice)) < 1e-5


def test_named_losses_do_not_see_a_batch_that_an_earlier_pass_edited(tmp_path, train):
    class Editing(Net):
        def forward(self, batch):
            batch["x"].mul_(2)
            return super().forward(batch)

    for name, loss in (
        ("named", lambda output, batch: {"a": output.square()}),
        ("lone", lambda output, batch: output.square()),
    ):
        jl.fit(Editing(), loss, train, out=tmp_path / name, optimizer=sgd, batch_size=20, slices=3, clip=1.0)
    assert_close(tmp_path / "named", tmp_path / "lone", 1e-6)


@pytest.mark.filterwarnings("ignore:the loss is a bare scalar")
def test_a_function_written_as_torchs_losses_gets_the_target(tmp_path, train):
    for name, loss in (("function", functional.mse_loss), ("module", nn.MSELoss())):
        jl.fit(Net(), loss, train, out=tmp_path / name, optimizer=sgd, batch_size=20)
    assert_close(tmp_path / "function", tmp_path / "module", 1e-6)


def test_a_detached_loss_is_warned_of(tmp_path, train, capsys):
    jl.fit(Net(), lambda output, batch: output.detach(), train, out=tmp_path, optimizer=sgd, batch_size=20)
    assert capsys.readouterr().err.count("depends on no trained parameter") == 1


HOW = {"optimizer": sgd, "batch_size": 20}


def test_a_column_of_outputs_is_not_silently_broadcast_against_the_labels(tmp_path, train):
    def trained(name, loss):
        how = HOW | {"forward": lambda model, batch: model(batch)[:, None], "steps": 3}
        how["transform"] = lambda batch, ctx: batch | {"label": batch["label"].float()}
        return jl.fit(Net(), loss, train, out=tmp_path / name, **how).path

    assert_close(trained("function", nn.functional.mse_loss), trained("module", nn.MSELoss()), 1e-6)
    with pytest.warns(UserWarning, match="each pair of rows"):
        trained("own", lambda output, batch: (output - batch["label"]).square())


def cox(risks, times):
    """Each event is compared with all rows that last longer. A time below 0 is an event's."""
    at_risk = risks[None, :, 0].masked_fill(times[None].abs() < times[:, None].abs(), -1e30)
    return (at_risk.logsumexp(1) - risks[:, 0])[times < 0]


@pytest.mark.parametrize("events", [[30, 50], []], ids=["rare", "only later"])
def test_a_loss_that_compares_rows_only_for_rare_labels_sees_the_whole_batch(tmp_path, events):
    def loss(output, y):
        return cox(output, y) if events or jl.progress().epoch else cox(output, y.abs())

    times = torch.arange(1.0, 61).index_fill(0, torch.tensor(events or [30, 50]), -0.5)
    whole, cut = (
        by_fit(tmp_path / str(n), perceptron(), loss, batches(labels=times), slices=n, epochs=2) for n in (1, 2)
    )
    assert distance(whole, cut) < 1e-6 < distance(whole, perceptron())


def test_a_losss_parameters_go_with_the_kept_model(tmp_path):
    model, loss, valid = perceptron(), Prototypes(), batches(labels=(LABELS + 1) % 3)
    for _ in range(2):
        by_fit(tmp_path / "run", model, loss, valid=valid, epochs=3, metrics={"error": lambda *_: jl.progress().step})
        best = jl.Run(tmp_path / "run").metrics
        assert jl.evaluate(model, valid, loss=loss)["loss"] == pytest.approx(best["loss"])
    assert best["loss"] != jl.Run(tmp_path / "run").history[-1]["valid_loss"]
    how = {"valid": valid, "init": tmp_path / "run", "validation": jl.Validation(at_start=True)}
    by_fit(tmp_path / "next", perceptron(), Prototypes(), **how)
    assert jl.Run(tmp_path / "next").history[0]["valid_loss"] == pytest.approx(best["loss"])


def test_a_loss_module_is_validated_in_evaluation_mode(tmp_path):
    class Centred(nn.Module):
        rows = 0

        def forward(self, output, y):
            self.rows += len(y) * self.training
            return functional.cross_entropy(output, y)

    jl.evaluate(by_fit(tmp_path, perceptron(), loss := Centred(), valid=batches()), batches(), loss=loss)
    assert (loss.rows, loss.training) == (60, True)
