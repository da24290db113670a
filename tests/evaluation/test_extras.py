"""The columns beside the scores: similarity search, the cost of an update, and a file's own."""

import csv
import io
import json
import statistics
from pathlib import Path

import pytest
import torch

import mnmt
from mnmt.mining.embedding import similarity
from mnmt.mining.embedding.encoders import load_encoder

pytestmark = pytest.mark.usefixtures("_runs")
SYSTEMS = ["Plain=seed*/first", "Other=seed1/second", "Pivot=seed1/first@en"]


def write_times(model, seconds_by_update):
    entries = [{"split": "train", "update": at, "seconds_per_update": time} for at, time in seconds_by_update.items()]
    Path(model, "log.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def found_by_the_similarity_command(model):
    texts = similarity.read_multi_way(similarity.find_multi_way("text/test.{lang}", ["de", "fr"]))
    encoder = load_encoder(model, torch.device("cpu"), "fp32", "max", None)
    embeddings = {language: encoder.of(language).embed(lines, language) for language, lines in texts.items()}
    return statistics.fmean(similarity.accuracies(texts, embeddings, torch.device("cpu")).values())


def test_all_three_stand_beside_the_averages():
    write_times("seed1/first", {30: 1.0, 40: 5.0})  # 2 s
    write_times("seed2/first", {40: 4.0})
    write_times("seed1/second", {6: 7.5})
    Path("paper.csv").write_bytes('\ufeffModel,Paper\r\n\r\nOther,"=19,88"\r\nAbsent,1'.encode())
    options = {"similarity": True, "cost": True, "beside": "paper.csv", "directions": "zero-shot", "device": "cpu"}
    evaluation = mnmt.evaluate(SYSTEMS, **options)

    rows = {row["system"]: row for row in csv.DictReader(io.StringIO(evaluation.tables("csv")))}
    assert [row["extra: Cost of an update"] for row in rows.values()] == ["1.0", "2.5", ""]
    assert [row["extra: Paper"] for row in rows.values()] == ["", "'=19,88", ""]
    expected = statistics.fmean(map(found_by_the_similarity_command, ["seed1/first", "seed2/first"]))
    assert float(rows["Plain"]["extra: Similarity search, %"]) == pytest.approx(expected)

    lines = evaluation.tables("markdown").splitlines()
    other = next(line for line in lines if line.startswith("| Other"))
    assert [cell.strip() for cell in other.split("|")[-3:-1]] == ["2.5", "=19,88"]
    assert any("over the 3 s of Plain" in line for line in lines)


def test_one_model_has_them_in_a_table_of_their_own_and_the_trainer_logs_the_time():
    text = mnmt.evaluate("seed1/second", cost=True, directions="de-fr", device="cpu").tables()
    assert "1.0" in text.partition("Other figures")[2].partition("The cost of an update")[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header with commas"),
        ("Model;Paper\nPlain;1", "needs a header with commas"),
        ("Model,Paper\nPlain,1,2", "has 3 cells"),
        ("Model,Paper\nPlain,1\nPlain,2", "two rows for 'Plain'"),
        ("Model,Paper\nplain,1", "They are 'Plain', 'Other', 'Pivot'"),
        ('Model,Paper\nPlain,"1', "not valid CSV"),
    ],
)
def test_a_bad_file_is_refused_before_any_decoding(decoded, content, message):
    Path("paper.csv").write_text(content)
    with pytest.raises(mnmt.MnmtError, match=message):
        mnmt.evaluate(SYSTEMS, beside="paper.csv")
    assert not decoded


def test_a_cost_needs_a_log_and_the_file_is_not_replaced():
    Path("seed1/first/log.jsonl").unlink()
    with pytest.raises(mnmt.MnmtError, match="none of the models has"):
        mnmt.evaluate("seed1/first", cost=True)
    Path("paper.csv").write_text("Model,Paper\nPlain,1")
    with pytest.raises(mnmt.MnmtError, match=r"paper\.csv"):
        mnmt.evaluate(SYSTEMS, beside="paper.csv", output="paper.csv")
    assert Path("paper.csv").read_text() == "Model,Paper\nPlain,1"
