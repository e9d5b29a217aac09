"""Which runs count as finished, and what may be done with the others."""

import pytest
import toys
from click_logs import criteo_like

import jagline as jl


def test_an_unfinished_run_is_used_only_with_a_checkpoint_and_the_same_command_finishes_it(tmp_path, capsys):
    file, out = criteo_like(tmp_path / "clicks.tsv", 60), tmp_path / "run"
    job = {"train": [file], "model": "deepfm", "hidden": "8", "checkpoint_every": 2}

    def crash(step, **options):
        with pytest.raises(toys.Crash):
            jl.train("ctr", callbacks=[toys.crash_after(step)], **job | options)

    def assert_refused(run, saved):
        assert not jl.Run(run).finished
        for use in (jl.load, lambda run: jl.export(run, tmp_path / "served")):
            with pytest.raises(jl.JaglineError, match=f"has not finished training: it has saved {saved}") as error:
                use(run)
            assert "same training command again" in str(error.value)
            assert ("--checkpoint best" in str(error.value)) == (saved != "nothing")

    crash(1, out=out, steps=4)
    assert_refused(out, "nothing")
    crash(3, out=out, steps=4)
    assert_refused(out, "step 2 of 4")
    so_far = jl.load(out, checkpoint="best").predict(file)
    jl.train("ctr", out=tmp_path / "warm", init=out, steps=1, **job)
    assert f"warning: {out} has not finished training" in capsys.readouterr().err

    assert jl.train("ctr", out=out, steps=4, **job).finished
    assert jl.load(out, checkpoint=2).predict(file) == so_far != jl.load(out).predict(file)

    crash(1, out=tmp_path / "next", continue_from=out, steps=4, train=[criteo_like(tmp_path / "next.tsv", 60, seed=1)])
    assert_refused(tmp_path / "next", "step 0 of 4")

    crash(5, out=out, steps=8)  # before the longer run's first checkpoint
    assert_refused(out, "step 4 of 8")

    def stop(event):
        if event.kind == "step" and event.step == 6:
            event.stop()

    assert jl.train("ctr", out=out, steps=8, callbacks=[stop], **job).step == 6
    assert len(jl.load(out).predict(file)) == 60
