"""What `train` leaves in a run: each recipe's panels, checked against its predictions, with markup in the data."""

import csv
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from report_pages import ESCAPING, HOSTILE, read_page, saved_panels
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.remote._cache import Cache
from jagline.tools._report._charts import ABSENT


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def train(command, tmp_path):
    def start(recipe, *options, out="run", steps=6):
        result = command("train", recipe, *options, "--steps", steps, "--out", out)
        assert "report lacks" not in result.err
        return read_page(tmp_path / out / "report.html")

    return start


@pytest.fixture
def predict(command):
    def scores(path, *options):
        command("predict", "run", path, "--out", "scores.parquet", *options)
        return pd.read_parquet("scores.parquet")

    return scores


def write_rows(name, rows):
    pd.DataFrame(rows).to_json(name, orient="records", lines=True)


def write_clicks(name, rows, *, seed=0, new_sites=0):
    """Sites from 12 on are new. Some rows have no site, and all have two tags."""
    rng = np.random.default_rng(seed)
    sites, tags = rng.integers(12 + new_sites, size=rows), rng.integers(6, size=rows)
    table = {
        "label": (rng.random(rows) < 0.1 + 0.5 * (sites % 2)).astype(int),
        HOSTILE: [f"site{site}" if row % 10 else "" for row, site in enumerate(sites)],
        "tags": [f"tag{tag}|{'rare' if new_sites and row % 2 else 'usual'}" for row, tag in enumerate(tags)],
    }
    pd.DataFrame(table).to_csv(name, index=False)
    return pd.DataFrame(table)


@pytest.mark.parametrize("options", [(), ("--ignore", "tags", "--split-tables")])
def test_ctr_agrees_with_scikit_learn(train, predict, tmp_path, options):
    write_clicks("train.csv", 400)
    valid = write_clicks("valid.csv", 300, seed=1, new_sites=4)
    page = train("ctr", "--train", "train.csv", "--valid", "valid.csv", *options)
    scores, labels = predict("valid.csv")["score"], valid["label"]

    (roc,), (calibration,) = (saved_panels(tmp_path / "run", title) for title in ("ROC", "Calibration"))
    corners = np.column_stack(roc_curve(labels, scores, drop_intermediate=False)[:2])
    points = np.array(roc["lines"]["true positive rate"])
    assert np.abs(points[:, None] - corners).max(2).min(1).max() < 1e-6
    assert np.trapezoid(points[:, 1], points[:, 0]) == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)
    assert f"AUC {roc_auc_score(labels, scores):.4f} on 300 rows" in page.card("ROC").text
    rates, means = calibration_curve(labels, scores, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(calibration["lines"]["click rate"], np.column_stack([means, rates]), atol=1e-6)

    new = np.mean([int(site.removeprefix("site")) >= 12 for site in valid[HOSTILE] if site])
    expected = {HOSTILE: f"{new:.1%}"} | ({} if options else {"tags": "25.0%"})
    assert {name: rate for name, _, rate in page.card("Unknown ids").table} == expected
    assert page.card("ROC").one("tag").text == "validation rows"


def test_the_page_is_whole_after_a_move_and_never_shows_an_earlier_model(train, command, tmp_path):
    write_clicks("train.csv", 200)
    write_clicks("test.csv", 100, seed=1)
    first = train("ctr", "--train", "train.csv", "--test", "test.csv")
    assert f"Test auc {command('eval', 'run', '--json').json['auc']:.4f}" in first.one("scores").text
    assert first.card("ROC").one("tag").text == "test rows"
    moved = shutil.copytree("run", tmp_path / "elsewhere" / "run")
    again = train("ctr", "--train", "train.csv")
    assert again.one("scores").text == first.one("scores").text
    assert again.card("ROC").one("tag").text == "training rows"

    train("ctr", "--train", "train.csv", "--test", "test.csv", steps=9)
    command("report", "run", moved)
    assert read_page(tmp_path / "report.html").card("ROC").one("legend").text == f"{tmp_path.name}/run elsewhere/run"
    shutil.copy(moved / "report.json", "run")  # as if the longer training had been killed before its report
    command("report", "run")
    assert not read_page(tmp_path / "run" / "report.html").cards("ROC")
    fresh = train("ctr", "--train", "train.csv", "--resume", "never")
    assert "Test" not in fresh.one("scores").text
    assert (tmp_path / "run" / "replaced-1" / "report.html").exists()

    shutil.rmtree("run")
    Cache().clear()
    (moved / "report.html").unlink()
    command("report", moved)
    assert read_page(moved / "report.html").text == first.text


def test_runs_stand_side_by_side_only_on_the_same_held_out_rows(train, command, tmp_path):
    for day in range(3):
        frame = write_clicks(f"{day}.csv", 200, seed=day, new_sites=day)
        frame["time"] = [f"2024-05-{10 + 2 * day + row % 2}T10:00:00" for row in range(200)]
        frame.to_csv(f"{day}.csv", index=False)
    alone = train("ctr", "--train", "0.csv", "--valid", "2.csv", out="one")
    scores = command("eval", "one", "2.csv", "--json").json
    opening = alone.one("scores").text
    assert f"auc {scores['auc']:.4f}" in opening and f"mean_label {scores['mean_label']:.4f}" in opening
    assert f"unknown {HOSTILE} {scores['unknown'][HOSTILE]:.1%}" in opening and "95%: " in opening
    days = [[row[0], row[1], float(row[-1])] for row in alone.card("Scores by day").table[1:]]
    assert days == [[f"2024-05-{14 + odd}", "100", frame["label"][odd::2].mean()] for odd in (0, 1)]
    train("ctr", "--train", "0.csv", "--valid", "2.csv", "--ignore", "tags,time", out="same")
    train("ctr", "--train", "0.csv", "--valid", "1.csv", out="other")
    assert "not scores" in train("ctr", "--train", "1.csv", "--continue-from", "one", out="next").text

    def beside(run):
        return read_page(tmp_path / command("report", "one", run).out.strip())

    page = beside("same")
    assert not page.all("caution") and page.card("ROC").one("legend").text == "one same"
    assert ABSENT not in next(row for row in page.one("scores").table if row[0] == "Validation auc")
    page = beside("other")
    assert "jagline compare" in page.one("caution").text and len(page.cards("ROC|Validation auc")) == 4
    assert [row.count(ABSENT) for row in page.one("scores").table if row[0] == "Validation auc"] == [1, 1]
    page = beside("next")
    assert page.card("ROC").one("tag").text == "validation rows"
    assert ["continues", ABSENT, "one"] in page.one("differences").table
    assert not set('{["') & set(" ".join(page.texts("settings")))


def test_ranges_of_a_number_are_in_order_and_warnings_come_first(command, tmp_path):
    prices = np.random.default_rng(0).exponential(30, 300).round(1)
    pd.DataFrame({"label": np.arange(300) % 2, "price": prices}).to_csv("prices.csv", index=False)
    pd.DataFrame({"label": [0, 1] * 30, "price": [5.5] * 60}).to_csv("alike.csv", index=False)
    how = ["train", "ctr", "--train", "prices.csv", "--steps", 1, "--buckets", 8, "--out", "run", "--json", "--test"]
    (warning,) = command(*how, "alike.csv").json["warnings"]
    page = read_page(tmp_path / "run" / "report.html")
    assert "the same score" in warning and page.one("main").text.startswith(f"Warnings {warning} Test auc")
    pd.DataFrame({"label": np.arange(300) % 2, "price": prices**1.2}).to_csv("dearer.csv", index=False)
    command(*how, "dearer.csv")
    lowest, *others = command("eval", "run", "--by", "price", "--json").json["by"]
    edges = [float(name.removeprefix("from ")) for name in others]
    assert lowest.startswith("below") and len(edges) > 4 and edges == sorted(edges)


def test_each_kind_of_label_has_its_panels_and_its_importance(command, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.choice(list("abc"), 400), "noise": rng.choice(list("xy"), 400)})
    frame["plan"] = frame["shop"].map({"a": HOSTILE, "b": "free", "c": "free"})
    frame["price"] = frame["shop"].map({"a": 10, "b": 20, "c": 40}) + rng.normal(0, 1, 400)
    frame.to_csv("train.csv", index=False)
    (test := frame[:100].assign(plan=["new", *frame["plan"][1:100]], price=frame["price"] + 1)).to_csv(
        "t.csv", index=False
    )
    job = ["train", "ctr", "--train", "train.csv", "--test", "t.csv", "--hidden", 8, "--steps", 60, "--lr", 0.05]
    command(*job, "--label", "price,plan", "--task", "regression,classes", "--out", "run")
    predicted, page = jl.load("run").predict(test), read_page(tmp_path / "run" / "report.html")
    pairs = pd.crosstab(test["plan"], np.asarray(predicted["class_plan"]))
    (_, *chosen), *rows = page.card("Confusion matrix: plan").table
    assert chosen[-1] == "(not in training)" and sum(map(int, rows[-1][1:])) == 1
    assert int(rows[chosen.index("free")][1 + chosen.index("free")]) == pairs["free"]["free"] > 50
    errors = dict(saved_panels(tmp_path / "run", "Errors: price")[0]["rows"])
    wanted = np.quantile(predicted["score_price"] - test["price"], 0.25, method="inverted_cdf")
    assert errors["25%"] == pytest.approx(wanted, abs=1e-4)
    assert f"mean label {test['price'].mean():.4g}" in page.card("Predicted against true: price").text
    assert page.card("Scores by shop").table[0] == ["shop", "rows", "relative error", "RMSE: price", "accuracy: plan"]
    found = command("eval", "run", "t.csv", "--importance", "--json").json["importance"]
    assert found["shop"]["relative_error_rise"] > 0.3 > 3 * abs(found["noise"]["relative_error_rise"])


def test_a_page_that_cannot_be_written_costs_a_warning(command, tmp_path):
    write_clicks("train.csv", 100)
    (tmp_path / "run" / "report.html").mkdir(parents=True)
    result = command("train", "ctr", "--train", "train.csv", "--steps", 2, "--out", "run", "--json")
    assert "warning: the run has no new report: " in result.err and "report.html is not one that" in result.err
    assert result.json["steps"] == 2


OWN_RECIPE = """
import numpy as np
from jagline.recipes import Recipe, ctr
from jagline.recipes.panels import Bars, Curves, Table

def report(sample):
    yield Bars(title="Signs", bars=[("down", np.float32(-1)), ("up", 3), ("none", float("nan"))])
    yield Curves(title="Lines", x="a", y="b", lines={"one": np.array([[0, 1], [1, 2]]), "empty": []})
    yield Table(title="Ragged", columns=["one"], rows=[[1, 2]])

parts = {name: getattr(ctr.recipe, name) for name in ("Options", "Scoring", "preprocessor", "hold_out", "task")}
recipe = Recipe.from_parts("own", summary="ctr with other panels", report=report, **parts)
"""


def test_another_package_adds_panels_and_its_mistake_costs_only_the_rest(command, tmp_path, monkeypatch):
    (tmp_path / "own_report_recipe.py").write_text(OWN_RECIPE)
    (about := tmp_path / "own-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: own\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[jagline.recipes]\nown = own_report_recipe:recipe\n")
    write_clicks("train.csv", 100)
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        result = command("train", "own", "--train", "train.csv", "--steps", 2, "--out", "run")
    assert "warning: the report lacks some of the recipe's panels: the panel 'Ragged' is malformed" in result.err
    command("report", "run")
    page = read_page(tmp_path / "run" / "report.html")
    assert page.one("panels").texts("h3") == ["Signs", "Lines"]
    bars = [bar.attributes["style"] for bar in page.card("Signs").all("i")]
    assert bars[:2] == ["margin-left:0.0%;width:25.0%", "margin-left:25.0%;width:75.0%"]
    assert page.card("Lines").texts("probe") == ["a 0 one 1", "a 1 one 2"]


def write_log(histories):
    """An item a day, from May 10 for even users and from May 11 for odd ones."""
    events = [
        {"user": f"u{user}", "item": item, "date": f"2024-05-{10 + user % 2 + day}"}
        for user, items in enumerate(histories)
        for day, item in enumerate(items)
    ]
    pd.DataFrame(events).to_csv("log.csv", index=False)


def test_sasrec_is_scored_by_day_and_compared_with_a_run_of_other_items(train, command):
    histories = [[f"i{(user + step) % 20}" for step in range(5)] for user in range(40)]
    write_log(histories)
    page = train("sasrec", "--train", "log.csv", "--dim", 8, "--layers", 1, "--lr", 0.05, steps=30)
    header, *days = page.card("Scores by day").table
    scores = command("eval", "run", "--json").json
    assert [row[:2] for row in days] == [["2024-05-14", "20"], ["2024-05-15", "20"]]
    assert np.mean([float(row[header.index("mrr")]) for row in days]) == pytest.approx(scores["mrr"], abs=1e-3)
    write_log([[f"i{user % 3 + step}" for step in range(5)] for user in range(9)])
    train("sasrec", "--train", "log.csv", "--dim", 8, "--layers", 1, out="few", steps=1)
    write_log([[]] * 40 + histories)
    found = command("compare", "run", "few", "log.csv", "--json", status=1).json
    assert (found["metric"], found["old"], found["groups"]) == ("ndcg@10", pytest.approx(scores["ndcg@10"]), 40)


def test_din_shows_the_weights_that_predict_explains(train, predict, tmp_path):
    rng = np.random.default_rng(0)
    histories = [[f"<script>{item}</script>" for item in rng.permutation(12)[:6]] for _ in range(20)]
    write_log(histories)
    page = train("din", "--train", "log.csv", "--dim", 4, "--lr", 0.05)
    assert [row[:2] for row in page.card("Scores by day").table[1:]] == [["2024-05-15", "20"], ["2024-05-16", "20"]]
    cards = page.cards("Attention over a history")
    assert len(cards) == 3
    header, *rows = cards[0].table
    history, candidates = [row[0] for row in rows], [name.removeprefix("for ") for name in header[1:]]
    assert [*history, candidates[0]] in histories

    write_rows("ask.jsonl", [{"history": " ".join(history)}])
    explained = predict("ask.jsonl", "--top", 12, "--explain", 5).set_index("item")
    for column, candidate in enumerate(candidates, 1):
        weights = dict(zip(explained.because[candidate], explained.weights[candidate], strict=True))
        assert {row[0]: float(row[column]) for row in rows} == pytest.approx(weights, abs=1e-3)
        assert f"{candidate}: label {2 - column}, score {explained.score[candidate]:.2f}" in cards[0].text


@pytest.mark.parametrize(("options", "split"), [((), "training"), (("--valid", "valid.jsonl"), "validation")])
def test_din_shows_labelled_rows(train, options, split):
    rows = [{"history": f"a{row} b c"[: 2 + 2 * (row % 3)], "item": "d", "label": row % 2} for row in range(8)]
    write_rows("rows.jsonl", rows)
    write_rows("valid.jsonl", [row | {"item": "b"} for row in rows])
    page = train("din", "--train", "rows.jsonl", *options, steps=2)
    assert [card.one("tag").text for card in page.cards("Attention.*")] == [f"{split} rows"] * 3


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(
        tmp_path_factory.mktemp("encoder"), words=["boats", "sail", "far", "out", "at", "sea", "script"]
    )


@pytest.mark.parametrize("options", [(), ("--test", "news.jsonl", "--sentences", 2)])
def test_bertsum_marks_the_summary_that_predict_gives(train, predict, encoder, options):
    sentences = [f"Boats {HOSTILE} sail far out at sea.", "Sea boats sail out far out.", "Far at sea boats sail far."]
    long = [*sentences, *["Out at sea sail boats out."] * 40]
    write_rows("news.jsonl", [{"id": f"{ESCAPING}{n}", "text": long[n:], "summary": sentences[0]} for n in range(2)])
    page = train("bertsum", "--train", "news.jsonl", "--encoder", encoder, *options, steps=2)
    for name, summary in predict("news.jsonl").itertuples(index=False):
        card = page.card(re.escape(f"Article {name}"))
        assert card.texts("mark") == summary.split("\n")
        assert f"[…] Reference {sentences[0]}" in card.text
    assert f"Text {sentences[0]}" in page.cards("Article.*")[0].text
    if options:
        assert [row[0] for row in page.card("Scores of the baselines").table][-2:] == ["lead-3", "oracle"]


@pytest.fixture
def stories():
    lines = [(1, f"Mia wrote {HOSTILE}.", "Mia"), (2, "But Tom met Mia.", "Mia"), (2, "But Tom met Mia.", HOSTILE)]
    lines += [(3, "Then Mia left.", "Mia")]
    rows = [
        {"story": "one", "line": line, "sentence": text, "character": name, "labels": ["<script>"] * (line % 2)}
        for line, text, name in lines
    ]
    write_rows("stories.jsonl", rows)
    return rows


@pytest.mark.parametrize("options", [(), ("--freeze",)])
def test_narrative_draws_a_story_with_the_labels_that_predict_gives(train, predict, encoder, stories, options):
    labels = ["<script>", "calm"]
    page = train("narrative", "--train", "stories.jsonl", "--encoder", encoder, "--labels", ",".join(labels), *options)
    card = page.card("Story one")
    assert card.texts("caption") == list(dict.fromkeys(row["sentence"] for row in stories))
    for node, row, (_, scored) in zip(card.texts("node"), stories, predict("stories.jsonl").iterrows(), strict=True):
        said = ", ".join(label for label in labels if scored[f"{label}_predicted"]) or "none"
        assert node == f"{row['character']} predicted: {said} true: {', '.join(row['labels']) or 'none'}"
    assert sorted(card.texts("title")) == sorted(["next"] * 4 + ["cnext"] * 3 + ["contrast"] * 2 + ["before"] * 2)


def test_narrative_draws_a_story_of_the_link_task(train, encoder, stories):
    page = train("narrative", "--train", "stories.jsonl", "--encoder", encoder, "--task", "link", steps=2)
    assert page.card("Story one").texts("node") == [row["character"] for row in stories]


@pytest.mark.parametrize("count", [3, 25])
def test_classify_counts_the_mistakes_that_predict_makes(train, predict, tmp_path, count):
    classes = [HOSTILE, *(f"class {number:02}" for number in range(1, count))]
    labels = [classes[row % count] for row in range(50)]
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((f"word{row % 6} too", labels[row]) for row in range(50))])
    page = train("classify", "--train", "texts.csv", "--valid", "texts.csv", "--dim", 8)
    expected = confusion_matrix(labels, predict("texts.csv")["label"], labels=classes)
    accuracies = dict(zip(classes, expected.diagonal() / expected.sum(1), strict=True))
    shown = dict(saved_panels(tmp_path / "run", "Accuracy by class")[0]["bars"])
    assert list(shown.values()) == sorted(accuracies.values())[:20] == [accuracies[name] for name in shown]
    if count == 3:
        rows = ([name, *map(str, row)] for name, row in zip(classes, expected, strict=True))
        assert page.card("Confusion matrix").table == [["", *classes], *rows]
    else:
        _, *mistakes = page.card("Commonest mistakes").table
        assert len(mistakes) == 20
        assert all(expected[classes.index(true), classes.index(said)] == int(rows) for true, said, rows in mistakes)
