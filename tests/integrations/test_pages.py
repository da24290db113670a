"""The Python of the hosts' pages and examples, run as it is written, with small models in place of the real ones."""

import gzip
import math
import re
import runpy
import sys

import accelerate
import lightning
import pytest
import torch
from small_hub import save_models
from small_models import flat
from torch.utils.data import DataLoader

from manual import ROOT, blocks, section
from oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")
SENTENCES = {"en": "a dog runs\na cat\n", "de": "ein hund rennt\neine\tkatze\n", "fr": "un chien court\nun chat\n"}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """The models, and Multi30k's files."""
    folder = tmp_path_factory.mktemp("downloads")
    save_models(folder)
    for language, text in SENTENCES.items():
        (folder / f"train.{language}.gz").write_bytes(gzip.compress(text.encode()))
    return folder


@pytest.fixture(autouse=True)
def _beside_the_examples(downloads, monkeypatch):
    monkeypatch.chdir(downloads)
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which has already imported transformers, and returns what it prints."""

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, ".", *arguments])
        monkeypatch.syspath_prepend((ROOT / script).parent)
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_the_transformers_page(capsys):
    names = {}
    trained = []
    for block in blocks(section("docs/other-trainers.md", "transformers"), "python"):
        exec(block, names)
        trainer = names.pop("trainer", None)
        if trainer is not None:
            trained.append(type(trainer).__name__)
            assert all(0 < trainer.state.log_history[0][name] < math.inf for name in ("loss", "ce", "kl"))
    assert trained == [*2 * ["DistillationTrainer"], "CrossConSTTrainer", "CrossConSTTrainer", "RDropTrainer"]
    assert re.search(r"^ce \d\.\d+, kl \d\.\d+$", capsys.readouterr().out, flags=re.MULTILINE)


def test_the_lightning_and_accelerate_page():
    from toy import PAD, make_dataset

    names = {}
    for block in blocks(section("docs/other-trainers.md", "Lightning and Accelerate"), "python"):
        exec(block, names)

    no_files = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **no_files)
    trainer.fit(names["CrossConSTModule"](), DataLoader(make_dataset(8), 4))
    assert trainer.callback_metrics["ce"] > trainer.callback_metrics["kl"] > 0

    model = names["TranslatorWithLoss"]().eval()  # without dropout
    data = make_dataset(10)
    source, copy, target = data.tensors
    wanted = torch.autograd.grad(model(source, copy, target, (target != PAD).sum()), list(model.parameters()))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test's Trainer set it
    names["accumulate"](accelerate.Accelerator(cpu=True), model, [data[:3], data[3:]])
    assert_near(flat(weight.grad for weight in model.parameters()), flat(wanted), 2e-5)


@pytest.mark.parametrize(
    "command",
    ["t5_loop.py", "t5_trainer.py", "smollm2.py --method=distillation", "smollm2.py --method=crossconst"],
)
def test_fused_and_textbook_curves_agree(run, command):
    def curve(loss):
        output = run(*f"examples/{command} --steps=5 --batch-size=3 --loss={loss}".split())
        return [float(value) for value in re.findall(r"loss (\d+\.\d+)", output)]

    fused = curve("fused")
    assert len(fused) == 5
    assert fused == pytest.approx(curve("textbook"), rel=1e-5)


@pytest.mark.parametrize("method", ["distillation", "crossconst"])
def test_the_timing_of_steps(run, method):
    output = run("bench/smollm2_steps.py", f"--method={method}", "--steps=3", "--batch-size=2")
    assert re.findall(r"^(\w+): median step \d", output, flags=re.MULTILINE) == ["fused", "textbook"]
    assert float(output.split("differ by at most ")[1]) < 1e-5
