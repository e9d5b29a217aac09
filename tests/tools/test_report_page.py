"""The page of plain `fit` runs: curves, settings, and several runs side by side."""

import json
import math
import re
import shutil
import subprocess
import sys

import pytest
import toys
from report_pages import ESCAPING, HOSTILE, read_page

import jagline as jl


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "store", 64)


def fit(data, out, **options):
    usual = {"batch_size": 16, "steps": 8, "logging": jl.Logging(every=1, progress=False)}
    return jl.fit(toys.Net(), toys.BCE, data, out=out, optimizer=toys.adam, **usual | options)


@pytest.fixture(scope="module")
def original(data, tmp_path_factory):
    return fit(data, tmp_path_factory.mktemp("run"), valid=data, metrics=["auc"])


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "run")


@pytest.fixture
def page_of(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: read_page(tmp_path / command("report", *arguments).out.strip())


def write_history(run, losses):
    lines = ({"step": step, "epoch": step, "rows": step, "loss": loss} for step, loss in enumerate(losses, 1))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def line_of(card):
    return next(path.attributes["d"] for path in card.all("path"))


def test_a_page_has_the_scores_curves_times_and_settings(original, run, page_of, tmp_path):
    page, history = page_of(run), original.history
    assert (run / "report.html").exists()
    assert f"auc {original.metrics['auc']:.4f}" in page.one("scores").text
    charts = ["Loss", "Validation auc", "Learning rate", "Throughput, in rows a second", "Gradient norm"]
    assert page.one("curves").texts("h3") == charts
    for line, probe in zip(history, page.card("Loss").texts("probe"), strict=True):
        assert probe.startswith(f"step {line['step']} training {line['loss']:.4f}")
    seconds = [(key, value) for line in history for key, value in line.items() if key.startswith("seconds_")]
    forward = sum(value for key, value in seconds if key == "seconds_forward") / sum(value for _, value in seconds)
    assert float(re.search(r"forward ([\d.]+)%", page.one("time").text)[1]) == pytest.approx(100 * forward, abs=0.06)
    assert f"trained parameters {sum(weight.numel() for weight in toys.Net().parameters())} " in page.text
    assert "batch_size 16" in page.text
    assert str(tmp_path.parent) not in page.text


def test_points_lie_where_the_axes_say(run, page_of):
    write_history(run, [0.5, 0.1, 0.3, 0.2])
    card = page_of(run).card("Loss")
    across = {tick.text: tick.attributes["x"] for tick in card.all("x")}
    up = {tick.text: tick.attributes["y"] for tick in card.all("y")}
    expected = [(across[step], up[loss]) for step, loss in zip("1234", ["0.5", "0.1", "0.3", "0.2"], strict=True)]
    drawn = [float(number) for number in re.findall(r"[\d.]+", line_of(card))]
    assert drawn == [float(place.removesuffix("%")) for point in expected for place in point]
    assert float(up["0.5"][:-1]) < float(up["0.1"][:-1])


def test_a_long_history_is_thinned_and_keeps_its_spike_and_its_gap(run, page_of):
    losses = [1 + math.sin(step) / 10 for step in range(1, 20_001)]
    losses[7776], losses[15_000] = 9876.0, None
    write_history(run, losses)
    card = page_of(run).card("Loss")
    assert line_of(card).count("L") < 700
    assert line_of(card).count("M") == 2
    assert "step 7,777 training 9,876" in card.texts("probe")
    assert "log scale" in card.text


@pytest.mark.parametrize(
    "losses", [[0.5], [0, 0], [None, 0.5, None], [-3, -3], [1e-320, 1e299, 1e308], [1, 1 + 1e-15], [0.5, HOSTILE, [1]]]
)
def test_odd_curves_are_drawn_inside_the_plot(run, page_of, losses):
    write_history(run, losses)
    card = page_of(run).card("Loss")
    dots = re.findall(r"M([^,]+),([^h]+)h", card.one("dots").attributes["d"])
    assert dots
    assert all(0 <= float(place) <= 100 for dot in dots for place in dot)
    assert len(set(card.texts("y"))) == len(card.all("y")) > 1


def test_a_running_run_without_validation_has_a_page_at_every_stage(data, page_of, tmp_path):
    pages = {}

    def look(event):
        if event.kind == "step" and event.step in (1, 4):
            pages[event.step] = page_of(tmp_path / "live").text

    fit(data, tmp_path / "live", checkpoint_every=2, callbacks=[look])
    assert "No step has been logged yet" in pages[1]
    assert "unfinished, at step 3 of 8" in pages[4]
    write_history(tmp_path / "live", [None, None])
    with (tmp_path / "live" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    page = page_of(tmp_path / "live")
    assert "no validation or test scores" in page.one("scores").text
    assert "No value is finite" in page.card("Loss").text


def test_runs_of_one_name_are_told_apart_and_their_differences_come_first(data, run, page_of, tmp_path):
    fit(data, tmp_path / "other" / "run", batch_size=8, seed=3)
    page, names = page_of(run, "other/run", "other/../run"), [f"{tmp_path.name}/run", "other/run"]
    assert (tmp_path / "report.html").exists()
    differences = page.one("differences").table
    assert differences[:3] == [["", *names], ["batch_size", "16", "8"], ["seed", "0", "3"]]
    assert "optimizer.type" not in page.one("differences").text
    assert page.text.index("batch_size") < page.text.index("Training loss") < page.text.index("optimizer.type")
    assert page.card("Training loss").one("under").text == f"{names[0]} {names[1]} rows"  # steps would not compare
    assert page.card("Validation auc").one("legend").text == names[0]


def test_names_of_runs_metrics_and_settings_stay_text(data, page_of, run, tmp_path):
    name, attached = f"<script>{ESCAPING}", jl.Attachments(settings={HOSTILE: "</style>{{ 7 * 7 }}"})
    fit(data, tmp_path / name, valid=data, metrics=lambda *_: {ESCAPING: 1.0}, attachments=attached)
    for page in (page_of(name), page_of(name, run, "--out", "pages/both.html")):
        assert name in page.one("header").text
        assert ESCAPING in page.one("scores").text
        assert page.card(re.escape(f"Validation {ESCAPING}"))
        assert f"attached.{HOSTILE} </style>{{{{ 7 * 7 }}}}" in page.text


def findings(**panel):
    panels = [{"title": "Mine", "note": "", "split": "test"} | panel]
    return json.dumps({"format": "jagline-report", "version": 1, "step": 8, "test": {}, "panels": panels})


def test_saved_numbers_are_not_trusted_and_later_kinds_are_passed_over(run, page_of):
    (run / "report.json").write_text(findings(kind="marked_text", texts={"text": [["word", "1;background:url(x)"]]}))
    assert not page_of(run).card("Mine").all("mark")
    (run / "report.json").write_text(findings(kind="hologram"))
    assert not page_of(run).cards("Mine")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", "[]\n", "metrics.jsonl is damaged"),
        ("metrics.jsonl", "{\n", "metrics.jsonl is damaged"),
        ("report.json", "{", "or remove that file"),
        ("report.json", findings(kind="graph", rows=["a"], nodes=[[0, ESCAPING, ""]], edges=[]), "'Mine' is malformed"),
        ("report.json", '{"format": "jagline-report", "version": 2}', "upgrade jagline"),
    ],
)
def test_a_damaged_run_is_named_and_the_last_page_stays(command, run, name, content, message):
    command("report", run)
    last_page = (run / "report.html").read_text()
    (run / name).write_text(content)
    assert message in command("report", run, status=2).err
    assert (run / "report.html").read_text() == last_page


def test_mistaken_paths_are_refused(command, run, tmp_path):
    assert "not a run folder" in command("report", run, tmp_path, status=2).err
    assert "ends in .html" in command("report", run, "--out", run / "config.json", status=2).err
    assert "cannot write" in command("report", run, "--out", run / "config.json" / "page.html", status=2).err
    assert jl.Run(run).finished


def test_a_page_needs_no_torch_and_help_no_jinja(run):
    code = (
        "import sys; from jagline.cli import main; main(['report', '--help']); assert 'jinja2' not in sys.modules; "
        "main(); assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, "report", run], text=True)
    assert printed.splitlines()[-1] == str(run / "report.html")
