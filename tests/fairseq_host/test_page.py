"""The fairseq commands of docs/other-trainers.md, as typed, on a toy corpus. scripts/test-fairseq runs this."""

import fractions
import json
import os
import pickle
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils, utils
from toy_corpus import SMALL_TRANSFORMER, write_corpus

from manual import blocks, section
from mnmt.integrations.fairseq import USER_DIR

PREPROCESS, FIRST_STAGE, SECOND_STAGE, GENERATE = blocks(section("docs/other-trainers.md", "fairseq"), "sh")
#: Added to the end of each `fairseq-train`, where a flag overrides the page's.
SHRINK = (
    f"{' '.join(SMALL_TRANSFORMER)} --max-tokens 400 --max-update 60 --lr 0.003 --warmup-updates 10 "
    "--log-interval 10 --log-format json --cpu --num-workers 0"
)


def shell(folder, command, flags=""):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        f"{command.strip()} {flags}",
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def train(folder, command, flags=""):
    """The training log's lines."""
    output = shell(folder, command, f"{SHRINK} {flags}")
    return [json.loads(line[line.index("{") :]) for line in output.splitlines() if "| train_inner |" in line]


def test_both_stages_resuming_and_translating(tmp_path):
    write_corpus(tmp_path)
    shell(tmp_path, PREPROCESS)

    first = train(tmp_path, FIRST_STAGE)
    assert float(first[-1]["loss"]) < 0.9 * float(first[0]["loss"])
    assert not any("kl_loss" in line for line in first)
    assert float(first[-1]["lr"]) == pytest.approx(0.003 * (10 / 60) ** 0.5, rel=1e-3)

    # Validation by BLEU puts numpy's types in the checkpoint.
    second = train(tmp_path, SECOND_STAGE, '--eval-bleu --eval-bleu-args \'{"beam": 1, "max_len_b": 12}\'')
    assert float(second[0]["nll_loss"]) < 0.9 * float(first[0]["nll_loss"])  # it started from the trained weights
    assert second[0]["num_updates"] == "10"
    assert all(float(line["kl_loss"]) > 0 for line in second)

    without_restoring = re.sub(r"--restore-file \S+|--reset-\S+", "", SECOND_STAGE)
    resumed = train(tmp_path, without_restoring, "--max-update 70")
    assert [line["num_updates"] for line in resumed] == ["70"]

    translations = shell(tmp_path, GENERATE, "--max-len-b 12")
    assert translations.count("\nH-") == 20


def test_other_objects_in_a_checkpoint_are_still_refused(tmp_path):
    utils.import_user_module(Namespace(user_dir=USER_DIR))
    torch.save({"cfg": Namespace(ratio=fractions.Fraction(1, 3))}, tmp_path / "other.pt")
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction"):
        checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "other.pt"))
