import subprocess
import sys

import pytest

import jagline as jl
from jagline.cli._shared import show


def test_the_demo_says_that_it_is_synthetic_and_finds_most_of_the_signal(command, tmp_path):
    result = command("demo", "--rows", 12_000, "--out", tmp_path)
    assert "synthetic" in result.err
    assert "synthetic" in result.out
    ceiling = float(result.out.split()[-1])
    assert 0.5 + 0.65 * (ceiling - 0.5) < command("eval", tmp_path / "run", "--json").json["auc"] < ceiling


def test_a_killed_demo_leaves_only_what_the_cache_clears(command, tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-m", "jagline", "demo", "--rows", "1000"], stderr=subprocess.PIPE) as demo:
        next(line for line in demo.stderr if b"synthetic" in line)
        demo.kill()
    assert list(tmp_path.rglob("train.csv"))
    command("cache", "clear")
    assert not list(tmp_path.rglob("train.csv"))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "ctr", "--help"], ["predict", "--help"]]
)
def test_help_does_not_import_torch(arguments):
    code = "import sys; from jagline.cli import main; main(); assert 'torch' not in sys.modules"
    assert "Usage: jagline" in subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)


def test_train_imports_neither_pandas_nor_the_compiler_and_learns_the_same(command, tmp_path):
    (log := tmp_path / "log.csv").write_text("click,user\n" + "1,ann\n0,bob\n0,eve\n" * 20)
    job = ["train", "ctr", "--train", log, "--steps", "5", "--out"]
    code = "import sys, jagline.cli; jagline.cli.main(); assert not {'pandas', 'torch._dynamo'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code, *job, tmp_path / "fresh"], check=True)
    command(*job, tmp_path / "here")
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("fresh", "here")}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "crt"], "unknown recipe 'crt'"),
        (["train", "ctr", "--out", "run"], "--train"),
        (["trian"], "trian"),
        (["eval", "."], "not a run folder"),
        (["inspect", "."], "store"),
        (["inspect", "absent"], "not a folder"),
    ],
)
def test_mistakes_end_with_status_2(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in command(*arguments, status=2).err


def test_inspect_shows_lengths_and_names_an_altered_shard(command, tmp_path):
    jl.write(tmp_path / "store", ({"ids\x1b[2J": list(range(row % 5))} for row in range(1000)))
    shown = command("inspect", tmp_path / "store").out
    assert "median 2" in shown
    assert "\x1b" not in shown
    (shard,) = (tmp_path / "store").glob("*.arrow")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert shard.name in command("inspect", tmp_path / "store", status=2).err


@pytest.mark.parametrize("as_json", [False, True])
def test_a_result_shows_no_password(capsys, as_json):
    show({"run": "https://me:hunter2@example.org/run"}, as_json=as_json)
    assert "https://me:***@example.org/run" in capsys.readouterr().out


def test_a_config_file_may_be_utf_16_and_gives_an_option_once(command, tmp_path):
    (tmp_path / "job.toml").write_text("batch-size = 1\rbatch_size = 2\r", "utf-16")
    assert "gives --batch-size twice" in command("train", "ctr", "--config", tmp_path / "job.toml", status=2).err
