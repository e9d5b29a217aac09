import gzip
import zipfile

import pytest
import toys

import jagline as jl
from jagline import formats
from jagline.formats._cache import cached


def contents(paths):
    return [file.read_text() for file in formats.input_files(paths)]


def test_folders_globs_and_archives_give_what_a_local_copy_gives(tmp_path, bucket, s3):
    root = tmp_path / "in"
    names = ["part-10.csv", "part-2.csv", "a/x.csv", "a-b/x.csv", "a.csv", "a/.hidden.csv", "a/README", "odd[1].txt"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "z.gz").write_bytes(gzip.compress(b"packed"))
    with zipfile.ZipFile(root / "z.zip", "w") as archive:
        archive.writestr("member.txt", "member")
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        s3.pipe_file(f"{bucket}/in/{path.relative_to(root)}", path.read_bytes())
    s3.pipe_file(f"{bucket}/inner.csv", b"shares the prefix")
    for pattern in ["", "a", "a/", "*.csv", "**/*.csv", "**", "a*", "*/x.cs?", "odd[1].txt", "z.*"]:
        assert contents(f"{bucket}/in/{pattern}") == contents(f"{root}/{pattern}"), pattern
    for pattern, message in [("absent", "does not exist"), ("*.tsv", "no file matches")]:
        with pytest.raises(jl.JaglineError, match=message):
            contents(f"{bucket}/in/{pattern}")


def test_packed_input_is_known_by_its_version(bucket, s3, proxy):
    url = f"{bucket}/rows.txt"

    def packed():
        entry = cached(url, {}, lambda folder: (folder / "t").write_text(contents(url)[0]), what="rows")
        return (entry / "t").read_text()

    s3.pipe(url, b"one")
    assert packed() == packed() == "one"
    assert proxy.downloads(".txt").total() == 1
    s3.pipe(url, b"two")
    assert packed() == "two"


def test_the_command_from_raw_files_to_predictions(tmp_path, bucket, s3, proxy, command, new_machine, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{row['label']:.0f},{row['user']},i{len(row['ids'])}\n" for row in toys.rows(200)]
    for name, part in {"train-1": lines[:80], "train-2": lines[80:160], "test": lines[160:]}.items():
        (tmp_path / f"{name}.csv").write_text("".join(["label,user,item\n", *part]))
        s3.put_file(f"{name}.csv", f"{bucket}/{name}.csv")
    proxy.fail_every(20)
    results = []
    for at in (tmp_path, bucket):
        assert command("pack", "ctr", f"{at}/train-*.csv", "--out", f"{at}/train", "--json").json["rows"] == 160
        command("pack", "ctr", f"{at}/test.csv", "--out", f"{at}/test", "--like", f"{at}/train")
        new_machine()
        train = ["train", "ctr", "--train", f"{at}/train", "--steps", 3, "--shuffle-shards", 2, "--json"]
        assert command(*train, "--test", f"{at}/test", "--out", f"{at}/run").json["run"] == f"{at}/run"
        new_machine()
        command("predict", f"{at}/run", f"{at}/test.csv", "--out", f"{at}/scores.csv")
        tuned = command(*train, "--init", f"{at}/run", "--valid", f"{at}/test.csv", "--out", f"tuned-{len(results)}")
        described = [command("inspect", f"{at}/{name}", "--json").json for name in ("train", "run")]
        results.append([command("eval", f"{at}/run", "--json").json, tuned.json["valid"], *described])
    proxy.reset()
    assert results[0] == results[1]
    assert results[1][-1]["settings"]["shuffle_shards"] == 2
    assert s3.cat_file(f"{bucket}/scores.csv") == (tmp_path / "scores.csv").read_bytes()
    assert s3.exists(f"{bucket}/run/test/shard-00000.arrow")
    assert not list(tmp_path.glob("s3*"))
    refusal = command("train", "din", "--train", f"{bucket}/train", "--out", "other", status=2)
    assert f"the store {bucket}/train was not made by" in refusal.err


def test_a_recipe_option_may_be_a_url(tmp_path, bucket, s3, command):
    (tmp_path / "feed.txt").write_text("1\t0\tu\td\t1:1\t2:1\n0\t0\tv\te\t1:1\t3:1\n")
    (tmp_path / "index.txt").write_text("city\aparis\t1\nage\aold\t2\nage\ayoung\t3\n")
    s3.put_file(str(tmp_path / "index.txt"), f"{bucket}/index.txt")
    for name, at in {"a": tmp_path, "b": bucket}.items():
        command("pack", "ctr", tmp_path / "feed.txt", "--feature-index", f"{at}/index.txt", "--out", tmp_path / name)
    assert jl.Store(tmp_path / "a").fingerprint == jl.Store(tmp_path / "b").fingerprint
