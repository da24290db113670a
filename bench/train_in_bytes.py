"""Trains with the loss's products in bytes and with dense ones, beside a second seed that shows what chance does.

python bench/train_in_bytes.py multi30k|smollm2 FOLDER OUT

Bytes are taken even where a layer or a batch is too small to gain from them. Each chunk must still pass its checks.
"""

import argparse
import collections
import random
import statistics
import sys
from pathlib import Path
from unittest import mock

import sacrebleu
import torch
import transformers

import mnmt
from mnmt.integrations.transformers import CopyCollator, CrossConSTTrainer
from mnmt.support.tables import Table
from mnmt.training import journal
from mnmt_kernels.loss.in_bytes import choice
from mnmt_kernels.loss.in_bytes.products import ByteProducts

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import smollm2

RUNS = [("bytes", 1), ("dense", 1), ("dense", 2)]
STEPS, BATCH, HELD_OUT = 60, 4, 100  # of SmolLM2


def multi30k(folder: Path, out: Path, seed: int) -> tuple[list[float], dict[str, float]]:
    """The losses of its CrossConST stage, and that stage's test BLEU."""
    recipe = mnmt.load_recipe("multi30k", [f"data.folder={folder}", f"seed={seed}", "training.precision=bf16"])
    mnmt.train(recipe, out, stages=["pretrained", "final"], device="cpu")
    losses = [line["loss"] for line in journal.read(out / "final") if line["split"] == "train"]
    evaluation = mnmt.evaluate(out / "final", device="cpu")
    return losses, {f"BLEU, {group}": evaluation.result(group).bleu.mean for group in ("supervised", "zero-shot")}


def smol(folder: Path, out: Path, seed: int) -> tuple[list[float], dict[str, float]]:
    """The seed orders the pairs. BLEU is of greedy translations of other pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2.STUDENT)
    pairs = random.Random(0).sample(smollm2.read_pairs(folder), STEPS * BATCH + HELD_OUT)
    examples = [smollm2.make_example(tokenizer, pair) for pair in pairs]
    settings = transformers.TrainingArguments(
        out, max_steps=STEPS, per_device_train_batch_size=BATCH, learning_rate=1e-4, bf16=True, use_cpu=True,
        seed=seed, **smollm2.LOG_ONLY,
    )  # fmt: skip
    model = smollm2.load(smollm2.STUDENT)
    collator = CopyCollator(transformers.DataCollatorForSeq2Seq(tokenizer))
    trainer = CrossConSTTrainer(model, settings, collator, examples[HELD_OUT:])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

    prompts = [each["input_ids"][: each["labels"].count(-100)] for each in examples[:HELD_OUT]]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    output = model.eval().bfloat16().generate(**batch, max_new_tokens=40, do_sample=False, use_cache=True)
    lines = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    bleu = sacrebleu.corpus_bleu(lines, [[pair.target for pair in pairs[:HELD_OUT]]]).score
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], {"BLEU": bleu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["multi30k", "smollm2"])
    parser.add_argument("folder", type=Path, help=smollm2.DATA_HELP)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    train = multi30k if arguments.model == "multi30k" else smol
    accepts = ByteProducts.accepts
    verdicts: collections.Counter[bool] = collections.Counter()

    def counted(*given: object) -> bool:
        verdicts[verdict := accepts(*given)] += 1
        return verdict

    rows = []
    for path, seed in RUNS:
        verdicts.clear()
        with (
            mock.patch.object(choice, "is_faster", lambda *_, path=path: path == "bytes"),
            mock.patch.object(ByteProducts, "accepts", counted),
        ):
            losses, scores = train(arguments.folder, arguments.out / f"{path}-{seed}", seed)
        thirds = [statistics.mean(part.tolist()) for part in torch.tensor(losses).tensor_split(3)]
        row = {"Products": path, "Seed": str(seed), "Chunks kept": f"{verdicts[True]:,} of {verdicts.total():,}"}
        row["Mean loss in each third"] = ", ".join(f"{each:.3f}" for each in thirds)
        rows.append(row | {name: f"{score:.1f}" for name, score in scores.items()})
        print(rows[-1], flush=True)
    print(Table.from_dicts("", rows).markdown())


if __name__ == "__main__":
    main()
