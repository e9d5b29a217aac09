"""A damaged model, export or feature file is refused, and never scores."""

import json
import shutil

import pytest
import toys
from click_logs import criteo_like

import jagline as jl
from jagline.cli import main


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for line in (
        job(criteo_like(folder / "log.tsv", 200), folder / "run"),
        job(folder / "log.tsv", folder / "unbroken", steps=6),
        ["export", folder / "run", "--out", folder / "export"],
    ):
        assert main(list(map(str, line))) == 0
    assert main(["pack", "ctr", str(folder / "log.tsv"), "--out", str(folder / "store")]) == 0
    return folder


@pytest.fixture
def copy(template, tmp_path):
    return shutil.copytree(template, tmp_path / "copy")


def job(log, out, steps=4):
    return ["train", "ctr", "--train", log, "--out", out, "--model", "wide", "--steps", steps, "--checkpoint-every", 2]


def zero_a_part(path):
    content = bytearray(whole := path.read_bytes())
    content[len(content) // 2 : len(content) * 3 // 4] = bytes(len(content) * 3 // 4 - len(content) // 2)
    assert content != whole
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        "run/model.safetensors",
        "run/features/features.safetensors",
        "export/model.onnx",
        "export/preprocessing/features/features.safetensors",
    ],
)
def test_a_zeroed_part_is_named_by_scoring_and_by_inspect(copy, command, name):
    folder = copy / name.partition("/")[0]
    command("inspect", folder)
    zero_a_part(copy / name)
    for arguments in (["eval", folder, copy / "log.tsv"], ["inspect", folder]):
        assert f"{name} is damaged" in command(*arguments, status=2).err
    with pytest.raises(jl.JaglineError, match="is damaged"):
        jl.load(folder)


@pytest.mark.parametrize(
    "name", ["run/checkpoints/step-000000002/optimizer.safetensors", "store/features/features.safetensors"]
)
def test_inspect_checks_checkpoints_and_what_lies_beside_a_store(copy, command, name):
    zero_a_part(copy / name)
    assert f"{name} is damaged" in command("inspect", copy / name.partition("/")[0], status=2).err


@pytest.mark.parametrize("name", ["vocabulary/shard-00000.arrow", "histories/items/index.bin"])
def test_inspect_checks_the_stores_in_a_run(command, tmp_path, name):
    (tmp_path / "log.txt").write_text("".join(f"u{user} a{user} b{user % 7} c{user % 5} d\n" for user in range(200)))
    command("train", "din", "--train", tmp_path / "log.txt", "--out", tmp_path / "run", "--steps", 1)
    command("inspect", tmp_path / "run")
    zero_a_part(tmp_path / "run" / name)
    assert name.partition("/")[0] in command("inspect", tmp_path / "run", status=2).err


def test_a_damaged_model_is_no_start_for_another_run(copy, command):
    zero_a_part(copy / "run/model.safetensors")
    assert "is damaged" in command(*job(copy / "log.tsv", copy / "next"), "--init", copy / "run", status=2).err


def test_a_model_that_was_replaced_on_purpose_scores_as_the_message_says(copy, command):
    zero_a_part(copy / "run/model.safetensors")
    assert 'remove "checksum" from summary.json' in command("eval", copy / "run", copy / "log.tsv", status=2).err
    summary = json.loads((path := copy / "run/summary.json").read_text())
    del summary["checksum"]
    path.write_text(json.dumps(summary))
    command("eval", copy / "run", copy / "log.tsv")


def test_a_kill_between_the_model_and_its_summary_leaves_a_run_that_scores(copy, command):
    earlier = (copy / "run/summary.json").read_bytes()
    command(*job(copy / "log.tsv", copy / "run", steps=6))
    (copy / "run/summary.json").write_bytes(earlier)
    command("eval", copy / "run", copy / "log.tsv")


@pytest.mark.parametrize("kept", [0, 10, 60])
def test_a_cut_summary_does_not_block_a_resume(copy, command, kept):
    (path := copy / "run/summary.json").write_bytes(path.read_bytes()[:kept])
    assert "resumed from step 4" in command(*job(copy / "log.tsv", copy / "run", steps=6)).err
    toys.assert_same_bits(copy / "run", copy / "unbroken")
