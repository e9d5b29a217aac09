"""Every recipe on the stand-in device, against the CPU."""

import pytest
import scored_runs
import tiny_encoders
import torch
from stand_in_device import NAME
from toys import assert_close

import jagline as jl

RECIPES = scored_runs.MAKERS | {"sasrec": scored_runs.sasrec}
NO_DROPOUT = ["--dropout", 0]  # whose masks differ between devices
OPTIONS = {"images": ["--model", "mnist"]} | dict.fromkeys(["ctr", "sasrec", "narrative"], NO_DROPOUT)
WAITING = {"texts", "bertsum", "narrative"}  # an LSTM and an encoder need their lengths or masks on the host
STEADY = ["--eps", 1e-3]  # or the optimiser turns a gradient's rounding error into a whole step


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_and_scores_as_on_the_cpu(tmp_path, monkeypatch, counts, name):
    sizes, no_dropout = tiny_encoders._sizes, {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    monkeypatch.setattr(tiny_encoders, "_sizes", lambda tokenizer: sizes(tokenizer) | no_dropout)
    cases = []
    for device in (NAME, "cpu"):
        (folder := tmp_path / device).mkdir()
        cases.append(RECIPES[name](folder, *OPTIONS.get(name, []), *STEADY, "--device", device))
    ours, theirs = cases
    assert_close(ours.run, theirs.run, 1e-4)
    trained = counts.launches
    on_device, on_cpu = (jl.load(ours.run, device=device) for device in (NAME, "cpu"))
    scored_runs.assert_same(on_device.predict(ours.rows), on_cpu.predict(ours.rows), 1e-5)
    torch.testing.assert_close(on_device.evaluate(ours.labelled), on_cpu.evaluate(ours.labelled), rtol=0, atol=1e-5)
    assert 0 < trained < counts.launches
    assert bool(counts.waits) == (name in WAITING), counts.waits


def test_ctr_continues_with_new_ids_as_on_the_cpu(tmp_path, command, counts):
    first = scored_runs.ctr(tmp_path, *STEADY, *NO_DROPOUT, "--device", NAME)
    rows = [row | {"user_id": str(int(row["user_id"]) + 6)} for row in first.labelled]
    job = ["train", "ctr", "--train", scored_runs.write_jsonl(tmp_path / "next.jsonl", rows), "--json"]
    for device in (NAME, "cpu"):
        result = command(*job, "--continue-from", first.run, "--out", tmp_path / device, "--device", device)
        assert result.json["continued"]["added"] == 6
    assert_close(tmp_path / NAME, tmp_path / "cpu", 1e-4)
    assert counts.waits == {}


@pytest.mark.parametrize(
    "target",
    ["--label spent,year,plan --task regression,regression,classes", "--label grade --task ranking --group query"],
)
def test_ctr_learns_other_targets_as_on_the_cpu(tmp_path, command, counts, target):
    rows = [
        {"shop": f"s{n % 7}", "spent": 2.0 ** (n % 9), "year": 2024 + n % 3, "plan": "abc"[n % 3]} for n in range(128)
    ]
    rows = [row | {"query": n * n % 31, "grade": n % 7 // 2} for n, row in enumerate(rows)]
    job = ["train", "ctr", "--train", scored_runs.write_jsonl(tmp_path / "rows.jsonl", rows), *STEADY, *NO_DROPOUT]
    job += [*target.split(), "--hidden", 8, "--steps", 8]
    for device in (NAME, "cpu"):
        command(*job, "--out", tmp_path / device, "--device", device)
    assert_close(tmp_path / NAME, tmp_path / "cpu", 1e-4)
    assert counts.launches
    assert counts.waits == {}
