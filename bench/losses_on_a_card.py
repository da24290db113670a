"""Checks the losses' Triton kernels on this card, and then times them beside their peers, in about 90 seconds.

    PYTHONPATH=.:kernels python bench/losses_on_a_card.py [--tiny]

It needs only torch and Triton, and nothing has to be built. It prints Markdown, each row as soon as it is done, and
fails if the kernels do not run or differ from float64. --tiny checks the script itself, on a CPU if there is no card.
"""

import argparse
import functools
import os
import statistics
import sys

import torch
import torch.nn.functional as F

import peers
from loss_cases import described, gradients, pair_of_logits, states_and_weight, training
from measure import DEVICE, HALF, OURS, Contender, seconds
from mnmt.losses import crossconst_loss, linear_cross_entropy
from mnmt_kernels import backends, checks
from mnmt_kernels.loss.check import check_loss
from mnmt_kernels.loss.terms import Variant, Work, Writes

DTYPE = HALF if DEVICE == "cuda" else torch.float16  # Triton's interpreter rounds bfloat16 the wrong way
LOGITS = [(8192, 32_000), (1024, 250_027)]  # rows, vocabulary. mBART's leaves the rows unaligned
LAYERS = [(8192, 512, 32_000), (4096, 1024, 256_000)]  # rows, width, vocabulary
CROSSCONST = Work.PAIRED | Work.SMOOTH_A | Work.KL_AB

# By name, so that nothing can fall back to plain torch.
our_crossconst = functools.partial(
    crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING, backend="triton"
)
our_linear = functools.partial(linear_cross_entropy, backend="triton")


def check(logits, layers):
    """Of each kernel that is to be timed, of the one that the trainer calls, and of the products around it."""
    device = torch.empty(0, device=DEVICE).device
    if reason := backends.obstacle("triton", device, DTYPE):
        sys.exit(f"The Triton backend {reason}")
    variants = [Variant(vocab, CROSSCONST) for _, vocab in logits]
    variants += [Variant(vocab, 0, Writes(a=True, b=False)) for *_, vocab in layers]
    variants += [Variant(layers[0][-1], CROSSCONST | Work.KL_BA | Work.STATS, Writes(a=True, b=True))]
    kernels = backends.launcher("loss", "triton")
    cases = {str(each): functools.partial(check_loss, kernels, device, DTYPE, each) for each in variants}
    cases["linear_cross_entropy"] = functools.partial(check_products, *layers[0])
    for name, case in cases.items():
        if reason := checks.failure(case):
            sys.exit(f"The Triton backend failed its check of {name}: {reason}")
    say(f"The Triton kernels match float64 in all {len(cases)} checks.")


def check_products(rows, width, vocab):
    """In several chunks, so that one is added to the weight's gradient. The logits are rounded too, hence the 4."""
    tensors, target = states_and_weight(min(rows, 256), width, vocab, DTYPE, sides=1)
    budget = len(target) * vocab * (1 if DEVICE == "cuda" else 3)  # a CPU's logits are float32
    ours = gradients(functools.partial(our_linear, reduction="sum", memory_budget=budget), tensors, target)

    def textbook(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight), target, reduction="sum")

    wanted = gradients(textbook, [x.double() for x in tensors], target)
    checks.compare("the gradient", ours, [x.cpu() for x in wanted], 4 * checks.TOLERANCE[DTYPE])


def race(contenders, rounds):
    """Each one's median time, taken in turns. A peer that cannot run here gets the reason instead."""
    failures = {name: checks.failure(functools.partial(seconds, each)) for name, each in contenders.items()}  # warm-up
    if failures[OURS]:
        sys.exit(f"mnmt failed: {failures[OURS]}")
    running = {name: each for name, each in contenders.items() if not failures[name]}
    turns = [{name: seconds(each) for name, each in running.items()} for _ in range(rounds)]
    return {name: failures[name] or statistics.median(turn[name] for turn in turns) for name in contenders}


def beside(ours, theirs):
    if isinstance(theirs, str):
        return "failed: `{}`".format(theirs.replace("`", "'").replace("|", "/"))
    return f"{theirs * 1e3:.3f} ({theirs / ours:.2f}×)"


def time_crossconst(shapes, rounds, compiles):
    say("\n| crossconst_loss | mnmt | torch.compile | GB/s | Share of copy bandwidth |")
    say("| --- | --: | --: | --: | --: |")
    for shape in shapes:
        pair, target = pair_of_logits(*shape, DTYPE)
        compiled = torch.compile(peers.textbook, fullgraph=True, dynamic=False) if compiles else peers.textbook
        contenders = {
            OURS: training(our_crossconst, pair, target),
            "torch.compile": training(compiled, pair, target),
            "copy": Contender(functools.partial(torch.empty_like(pair[0]).copy_, pair[0])),
        }
        times = race(contenders, rounds)
        ours = times[OURS]
        bandwidth = 6 * pair[0].nbytes / ours
        share = bandwidth / (2 * pair[0].nbytes / times["copy"])
        cells = f"{ours * 1e3:.3f} | {beside(ours, times['torch.compile'])} | {bandwidth / 1e9:.0f} | {share:.0%}"
        say(f"| {described(*shape, dtype=DTYPE)} | {cells} |")


def time_linear(shapes, rounds):
    say("\n| linear_cross_entropy | mnmt | Peer | Its time |\n| --- | --: | --- | --: |")
    for shape in shapes:
        tensors, target = states_and_weight(*shape, DTYPE, sides=1)
        others = {}
        if reason := checks.failure(lambda: others.update(peers.fused_linear(shape[-1], tuned=False))):  # noqa: B023
            say(f"| {described(*shape, dtype=DTYPE)} | | The installed peers | {beside(None, reason)} |")
        others["eager"] = lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight), target)
        for name, loss in others.items():  # a row each, since a peer may take long to compile
            times = race({OURS: training(our_linear, tensors, target), name: training(loss, tensors, target)}, rounds)
            cells = f"{times[OURS] * 1e3:.3f} | {name} | {beside(times[OURS], times[name])}"
            say(f"| {described(*shape, dtype=DTYPE)} | {cells} |")


def say(line):
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="shrink every size, and do not compile the peer")
    tiny = parser.parse_args().tiny
    if DEVICE == "cpu":
        if not tiny:
            sys.exit("torch sees no GPU. With --tiny, Triton's interpreter runs this script on the CPU.")
        os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined, at their first use
    logits, layers, rounds = ([(1, 37)], [(4, 8, 2048)], 1) if tiny else (LOGITS, LAYERS, 15)

    torch.manual_seed(0)
    say(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'No card'}, torch {torch.__version__}.")
    check(logits, layers)
    say(f"Times are forward and backward, in ms: the median of {rounds}. A ratio is the peer's time over mnmt's.")
    time_crossconst(logits, rounds, compiles=not tiny)
    time_linear(layers, rounds)


if __name__ == "__main__":
    main()
