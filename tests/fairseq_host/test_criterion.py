"""The fairseq criterion against the real host. scripts/test-fairseq runs this in Python 3.10."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fairseq import options, tasks
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from mnmt.integrations.fairseq import USER_DIR
from oracle import assert_near

BIN = Path(sys.executable).parent
CRITERION = ["--user-dir", USER_DIR, "--criterion", "mnmt_crossconst", "--label-smoothing", "0.1", "--alpha", "0.5"]
_SIZES = {"layers": 1, "embed-dim": 32, "ffn-embed-dim": 64, "attention-heads": 2}
TRANSFORMER = [
    "--arch=transformer",
    *(f"--{side}coder-{key}={n}" for side in ("en", "de") for key, n in _SIZES.items()),
]
LSTM = ["--arch=lstm", "--encoder-embed-dim=16", "--decoder-embed-dim=16", "--decoder-out-embed-dim=16"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A toy corpus: the tag says in which of two languages to spell the source's numbers."""
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(0)
    for split, count in (("train", 400), ("valid", 20)):
        rows = [(rng.choice("ab"), rng.choices(range(12), k=rng.randint(2, 7))) for _ in range(count)]
        (folder / f"{split}.src").write_text("".join(f"<{to}> {' '.join(map(str, x))}\n" for to, x in rows))
        (folder / f"{split}.tgt").write_text(
            "".join(f"{' '.join(f'{to}{n}' for n in x + x[:1] * (x[0] % 3))}\n" for to, x in rows)
        )
    prefixes = ["--trainpref", folder / "train", "--validpref", folder / "valid", "--destdir", folder / "bin"]
    subprocess.run([BIN / "fairseq-preprocess", "-s", "src", "-t", "tgt", "--joined-dictionary", *prefixes], check=True)
    return str(folder / "bin")


def build(data, *flags):
    arguments = [data, *CRITERION, "--dropout", "0", "--max-tokens", "100", *flags]
    sys.argv[1:] = arguments  # where fairseq looks for --user-dir
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))
    task = tasks.setup_task(cfg.task)
    task.load_dataset("valid")
    rows = [task.dataset("valid")[i] for i in range(6)]
    return task, task.build_model(cfg.model), task.build_criterion(cfg.criterion), rows


def plain_loss(task, model, rows, tag_size, prefix):
    """fairseq's own criterion plus a KL by hand, one sentence at a time."""
    collate, total = task.dataset("valid").collater, 0
    for row in rows:
        sample = collate([row])
        copy = collate(
            [row | {"source": torch.cat([row["source"][:tag_size], row["target"][prefix if tag_size else 0 :]])}]
        )
        log_p, log_q = (model(**batch["net_input"])[0].log_softmax(-1)[:, prefix:] for batch in (sample, copy))
        total += LabelSmoothedCrossEntropyCriterion(task, False, 0.1, prefix)(model, sample)[0]
        total += 0.5 * (log_p.exp() * (log_p - log_q)).sum()
    return total


@pytest.mark.parametrize(
    ("flags", "tag_size", "prefix"),
    [
        ([*TRANSFORMER, "--share-all-embeddings"], 1, 0),
        ([*TRANSFORMER, "--find-unused-parameters"], 1, 0),
        (TRANSFORMER, 0, 1),
        (TRANSFORMER, 1, 1),
        (LSTM, 1, 0),
    ],
)
def test_loss_and_gradients_match_a_plain_criterion(data, flags, tag_size, prefix):
    task, model, criterion, rows = build(
        data, *flags, f"--source-tag-size={tag_size}", f"--ignore-prefix-size={prefix}"
    )
    loss, sample_size, log = criterion(model, task.dataset("valid").collater(rows))
    wanted = plain_loss(task, model, rows, tag_size, prefix)
    assert_near(loss, wanted, 5e-6)
    ours, theirs = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, list(model.parameters()), materialize_grads=True)])
        for x in (loss, wanted)
    )
    assert_near(ours, theirs, 2e-5)
    assert sample_size == log["ntokens"] == sum(len(row["target"]) for row in rows)


def test_validation_logs_what_fairseqs_criterion_logs(data):
    task, model, criterion, rows = build(data, *TRANSFORMER, "--report-accuracy", "--sentence-avg")
    sample, stock = task.dataset("valid").collater(rows), LabelSmoothedCrossEntropyCriterion(task, True, 0.1, 0, True)
    model.eval()
    ours, theirs = ({key: float(value) for key, value in each(model, sample)[2].items()} for each in (criterion, stock))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert_near(criterion(model, sample, reduce=False)[0], stock(model, sample, reduce=False)[0], 5e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_langtok": "src"}, "does not begin with the target's language"),
        ({"encoder_langtok": "tgt", "lang_tok_replacing_bos_eos": True}, "in place of the source's </s>"),
    ],
)
def test_a_tag_that_the_copy_cannot_use_is_refused(data, settings, message):
    task, _, criterion, _ = build(data, *TRANSFORMER)
    task.args = argparse.Namespace(**settings)
    with pytest.raises(ValueError, match=message):
        type(criterion)(task, sys.modules["mnmt_fairseq"].CrossConSTConfig())


def test_fairseq_train_takes_real_steps(data, tmp_path):
    training = "--optimizer adam --lr 0.003 --max-tokens 400 --max-update 60 --log-interval 10 --log-format json --cpu"
    command = [BIN / "fairseq-train", data, *CRITERION, *TRANSFORMER, *training.split(), "--save-dir", tmp_path]
    result = subprocess.run([*command, "--num-workers", "0"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    logs = [json.loads(line[line.index("{") :]) for line in result.stdout.splitlines() if "train_inner" in line]
    assert float(logs[-1]["loss"]) < 0.9 * float(logs[0]["loss"])
    assert all(float(log["kl_loss"]) > 0 for log in logs)
    assert (tmp_path / "checkpoint_best.pt").exists()
