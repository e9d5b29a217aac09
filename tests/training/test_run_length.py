"""Under a shuffled token budget, an epoch's steps are counted when it begins."""

import pytest
import toys

import jagline as jl
from jagline.loading._plan import Plan

BUDGET = 11


def fit(train, out, **options):
    return jl.fit(toys.Net(), toys.BCE, train, out=out, optimizer=toys.adam, token_budget=BUDGET, **options)


def steps_in(train, epochs):
    loader = jl.Loader(train, token_budget=BUDGET, shuffle=True)
    return [sum(1 for _ in loader.epoch(epoch)) for epoch in range(epochs)]


def test_the_first_step_does_not_wait_for_later_epochs(tmp_path, train, monkeypatch):
    planned, window = set(), Plan._window
    monkeypatch.setattr(Plan, "_window", lambda plan, epoch, number: planned.add(epoch) or window(plan, epoch, number))
    with pytest.raises(toys.Crash):
        fit(train, tmp_path, epochs=1000, callbacks=[toys.crash_after(1)])
    assert max(planned) <= 3  # the loader reads ahead


def test_the_run_has_all_steps_of_its_epochs_however_it_is_broken(tmp_path, train, capsys):
    counts = steps_in(train, 5)
    assert len(set(counts)) > 1
    expected = fit(train, tmp_path / "by steps", steps=sum(counts))
    for crash in (3, counts[0], counts[0] + 1, sum(counts[:4])):
        with pytest.raises(toys.Crash):
            fit(
                train,
                tmp_path / "run",
                epochs=5,
                checkpoint_every=lambda step, at=crash: step == at,
                callbacks=[toys.crash_after(crash, "checkpoint")],
            )
    with pytest.raises(jl.JaglineError, match="not shortened"):
        fit(train, tmp_path / "run", epochs=4)
    run = fit(train, tmp_path / "run", epochs=5)
    assert (run.step, run.finished) == (sum(counts), True) and "lengthened" not in capsys.readouterr().err
    toys.assert_same_bits(run.path, expected.path)


def test_a_checkpoint_with_the_exact_total_resumes(tmp_path, train, capsys):
    total = sum(steps_in(train, 5))
    with pytest.raises(toys.Crash):
        fit(train, tmp_path, steps=total, checkpoint_every=2, callbacks=[toys.crash_after(3)])
    assert fit(train, tmp_path, epochs=5).step == total and "lengthened" not in capsys.readouterr().err


def test_a_schedule_is_given_the_exact_total(tmp_path, train):
    totals = set()
    run = fit(train, tmp_path, epochs=3, schedule=lambda step, total: totals.add(total) or 1.0)
    assert totals == {run.step} == {sum(steps_in(train, 3))}
