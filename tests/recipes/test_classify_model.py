import numpy as np
import pytest
import torch
from torch.nn import functional

import jagline as jl
from jagline.recipes.classify._model import ImageNetwork, TextNetwork, Transform, augmented, input_size
from jagline.recipes.classify._preprocessor import ExamplePreprocessor
from jagline.recipes.classify._rows import Form


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "name, shape, classes, weights",
    [
        ("mnist", (1, 28, 28), 10, 33_580),
        ("resnet32", (3, 32, 32), 10, 466_906),
        ("resnet50", (3, 224, 224), 1000, 25_557_032),
        ("vgg16", (3, 32, 32), 10, 15_249_866),
    ],
)
def test_networks_have_their_sizes(name, shape, classes, weights):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in ImageNetwork(name, shape, classes).parameters()) == weights


@pytest.mark.parametrize("name", ["mnist", "resnet32", "resnet50", "vgg16"])
def test_networks_train_on_a_single_tiny_image(name):
    torch.manual_seed(0)
    model = ImageNetwork(name, (1, 3, 5), 4)
    logits = model({"image": torch.randn(1, 1, 3, 5)})
    functional.cross_entropy(logits, torch.tensor([2])).backward()
    assert logits.shape == (1, 4)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("pooling", ["max", "last"])
def test_the_packed_lstm_equals_one_text_at_a_time(pooling):
    torch.manual_seed(0)
    model, lengths = TextNetwork(20, 6, 3, pooling), [3, 40, 1, 16, 17, 3]
    words = jl.Ragged.from_lengths(torch.randint(20, (sum(lengths),)), lengths)
    states = [model.lstm(model.projection(model.words(words[row])).tanh())[0] for row in range(len(words))]
    plain = model.output(torch.stack([state.amax(0) if pooling == "max" else state[-1] for state in states]))
    ours = model({"words": words})
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), model.parameters()) for x in (ours, plain)))


@pytest.mark.parametrize("how", ["shift", "mirror"])
def test_moved_images_are_windows_of_the_padded_image(how):
    image = np.arange(2 * 8 * 16, dtype=np.uint8).reshape(2, 8, 16)
    padded = np.pad(image, [(0, 0), (1, 1), (2, 2)], "edge")
    windows = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    windows += [window[..., ::-1] for window in windows] if how == "mirror" else []
    moved = augmented(torch.from_numpy(image).expand(400, -1, -1, -1), how, seeded())
    assert {one.numpy().tobytes() for one in moved} == {window.tobytes() for window in windows}


def test_large_images_are_cut_at_the_centre_outside_training():
    images = torch.randint(256, (2, 3, 256, 256), dtype=torch.uint8, generator=seeded())
    assert torch.equal(augmented(images, "none", seeded()), images[..., 16:240, 16:240])
    assert augmented(images, "mirror", seeded()).shape[2:] == input_size(256, 256) == (224, 224)


def test_warping_is_seeded_never_mirrors_and_is_for_training_alone():
    form = Form(kind="images", size=(12, 12), channels=1, max_words=1)
    transform = Transform(ExamplePreprocessor(form=form, classes=["a", "b"], mean=[10.0], deviation=[2.0]), "warp")
    ramps = (torch.arange(12, dtype=torch.uint8) * 20).expand(50, 1, 12, 12)

    def images(seed, training):
        return transform({"image": ramps}, jl.Context(seeded(seed), step=0, epoch=0, training=training))["image"]

    assert torch.equal(images(0, False), (ramps - 10.0) / 2)
    assert torch.equal(images(0, True), images(0, True)) and not torch.equal(images(0, True), images(1, True))
    assert (images(0, True).diff() > -1e-4).all()


@pytest.mark.parametrize("words, rows", [([-5, 3, 9], [0, 1, 0, 2, 3, 0]), ([], [0] * 6)])
def test_unknown_words_share_row_zero(words, rows):
    transform = Transform(ExamplePreprocessor(form=Form(kind="text", max_words=9), classes=["a", "b"], words=words))
    batch = {"words": jl.Ragged.from_lengths(torch.tensor([-9, -5, 0, 3, 9, 10]), [6])}
    assert transform(batch, jl.Context(seeded(), step=0, epoch=0, training=True))["words"].tolist() == [rows]
