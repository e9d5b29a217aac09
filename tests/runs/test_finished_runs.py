"""A finished run: setting it aside, and the step that its weights bring along."""

import shutil

import pytest
import torch
import toys

import jagline as jl
from jagline.util._files import files_in


class Stamped(toys.Net):
    def forward(self, batch):
        self.seen = jl.progress()
        return super().forward(batch)


def fit(out, **options):
    data, ascent = list(toys.rows(16)), lambda parameters: torch.optim.SGD(parameters, lr=0.1, maximize=True)
    return jl.fit(toys.Net(), toys.BCE, data, valid=data, out=out, optimizer=ascent, batch_size=8, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"), epochs=4, checkpoint_every=1)


@pytest.mark.parametrize("moves", [2, 6])
def test_a_run_whose_move_was_cut_short_is_set_aside_whole(run, tmp_path, monkeypatch, moves):
    out, move, done = shutil.copytree(run.path, tmp_path / "run"), shutil.move, []

    def interrupted(*paths):
        done.append(move(*paths))
        if len(done) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(out, resume="never", steps=1)
    assert fit(out, resume="never", steps=1).step == 1
    assert [path.name for path in out.glob("*repla*")] == ["replaced-1"]
    assert {*files_in(out / "replaced-1"), ".lock"} == set(files_in(run.path))
    toys.assert_same_bits(out / "replaced-1", run.path)


@pytest.mark.parametrize(("checkpoint", "position"), [(None, (2, 1, 8)), (7, (7, 3, 8))])
def test_loaded_weights_are_scored_at_their_own_step(run, checkpoint, position):
    run.load_weights(model := Stamped(), checkpoint=checkpoint)
    jl.predict(model, list(toys.rows(2)))
    assert model.seen == position
