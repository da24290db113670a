"""Beam search against CTranslate2 and transformers, what int8 costs in BLEU, and what a step asks of a GPU."""

import contextlib
import copy
import itertools
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sacrebleu
import torch

from counting import HostReads, Operators
from measure import DEVICE, OURS, Contender
from mnmt import Translator
from mnmt.conversion.ctranslate import export, specification
from mnmt.data.text import read_lines
from mnmt.data.vocabulary import EOS, PAD
from mnmt.decoding.native import native_engine
from mnmt.decoding.search import TorchEngine
from mnmt.model import attention
from mnmt.model.folder import Model
from mnmt.support import graphs
from mnmt_kernels.best import reference as best
from mnmt_kernels.decode import reference
from mnmt_kernels.decode.problem import Batch, Rules
from translation import SIZES, make_models
from updates import TAG

pytestmark = pytest.mark.filterwarnings("ignore:translating .* stopped at the limit")
BEAM = 5
PEER_BATCH = 32 if DEVICE == "cpu" else 128  # sentences
PRECISIONS = ["fp32", "int8"] if DEVICE == "cpu" else ["fp32", "fp16"]
COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}
TABLES = {False: "Beam 5, in batches", True: "Beam 5, one sentence at a time"}
each_way = pytest.mark.parametrize("singly", TABLES, ids=["batched", "singly"])


@pytest.fixture
def trained(request):
    if not (folder := request.config.getoption("--model")):
        pytest.skip("needs --model=FOLDER")
    return Path(folder)


@pytest.fixture
def captions(multi30k, shrink):
    """Multi30k's test set of 2016, by language."""
    paths = {language: Path(multi30k, f"test_2016_flickr.{language}.gz") for language in ("en", "de", "fr", "cs")}
    return {language: list(read_lines(path))[: shrink(1000)] for language, path in paths.items()}


@pytest.fixture
def ctranslate2_peers(precision, singly):
    """Starts the contenders for a job of ctranslate2_turns.py. Either way of using its threads may be the faster."""
    threads = torch.get_num_threads()
    ways = {"CTranslate2": {"inter_threads": 1, "intra_threads": threads}}
    if DEVICE == "cpu":
        ways["CTranslate2, each thread by itself"] = {"inter_threads": 1 if singly else threads, "intra_threads": 1}

    def start(folder, job, way):
        command = [sys.executable, Path(__file__).with_name("ctranslate2_turns.py")]
        process = processes.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        load = {"model_path": str(folder), "device": DEVICE, "compute_type": COMPUTE_TYPES[precision], **way}
        share = math.ceil(len(job["calls"][0]) / way["inter_threads"])
        options = job["options"] | {"beam_size": BEAM, "max_batch_size": min(share, PEER_BATCH)}
        print(json.dumps(job | {"load": load, "options": options}), file=process.stdin)

        def turn():
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return Contender(turn)

    with contextlib.ExitStack() as processes:
        yield lambda folder, job: {name: start(folder, job, way) for name, way in ways.items()}


def as_calls(items, singly):
    """What each call is given."""
    return [[item] for item in items] if singly else [items]


def warm_up(contenders):
    """Gives each one's results."""
    return {name: contender.run() for name, contender in contenders.items()}


def random_batch(size, sentences):
    """`</s>` is banned, so that every decoder takes the same number of steps."""
    pieces = np.random.default_rng(0).integers(4, size.vocab, (sentences, size.mean_length)).tolist()
    return Batch([[TAG, *each, EOS] for each in pieces], prefix=[EOS], banned=[EOS])


def search(engine, batch, steps):
    count = len(batch.sources)
    return engine.search(batch, Rules(EOS, BEAM), limits=[steps - 1] * count, keys=[0] * count)


class RandomModels:
    """Of one size: mnmt's network, the same weights in CTranslate2's `folder`, and transformers' model."""

    def __init__(self, name, folder):
        self.name = name
        self.size = SIZES[name]
        self.folder = folder
        self.network, self.transformers = (each.eval() for each in make_models(self.size))
        self.pieces = ["<pad>", "<unk>", "</s>", *map(str, range(3, self.size.vocab))]
        spec = specification(copy.deepcopy(self.network).cpu(), self.pieces, [PAD])
        spec.optimize()
        spec.save(str(folder))


@pytest.fixture(scope="module", params=SIZES)
def models(request, tmp_path_factory):
    torch.manual_seed(0)
    return RandomModels(request.param, tmp_path_factory.mktemp("exported"))


@each_way
@pytest.mark.parametrize("precision", PRECISIONS)
def test_random_weights(race, shrink, ctranslate2_peers, models, precision, singly):
    size = models.size
    steps = size.mean_length
    sentences = shrink(128 if DEVICE == "cuda" else 100 if size.settings.width < 512 else 32)
    if singly:
        sentences = max(sentences // 16, 1)
    batch = random_batch(size, sentences)
    network = models.network

    if DEVICE == "cpu":
        engine = native_engine(network, int8=precision == "int8")
    else:
        engine = TorchEngine(network, torch.float16 if precision == "fp16" else torch.float32)

    def ours():
        for sources in as_calls(batch.sources, singly):
            search(engine, batch._replace(sources=sources), steps)

    job = {
        "calls": as_calls([[models.pieces[token] for token in source[:-1]] for source in batch.sources], singly),
        "options": {"min_decoding_length": steps, "max_decoding_length": steps},
    }
    contenders = {OURS: Contender(ours), **ctranslate2_peers(models.folder, job)}

    @torch.inference_mode()
    def generate():
        source = torch.tensor(batch.sources, device=DEVICE)
        models.transformers.generate(
            source, attention_mask=source != PAD, num_beams=BEAM, min_new_tokens=steps, max_new_tokens=steps
        )

    if precision == "fp32" and not singly:
        contenders["transformers"] = Contender(generate)
    case = f"{models.name}, {precision}, {sentences} sentences of {steps} tokens"
    warm_up(contenders)
    race.times_only(f"{TABLES[singly]}, with random weights", case, contenders, race.rounds, tokens=sentences * steps)


@each_way
@pytest.mark.parametrize("precision", PRECISIONS)
def test_trained_model(race, ctranslate2_peers, trained, captions, tmp_path, precision, singly):
    """From text to text, English to German."""
    lines = captions["en"][:100] if singly else captions["en"]
    calls = as_calls(lines, singly)
    translator = Translator.load(trained, precision=precision)

    def ours():
        return [output for call in calls for output in translator.translate(call, to="de", beam=BEAM)]

    exported = tmp_path / "exported"
    export(trained, exported)
    job = {
        "calls": calls,
        "options": {},
        "vocabulary": str(exported / "vocabulary.model"),
        "tag": "<de>",
        "max_length": Model.load(trained).card.max_length,
    }
    contenders = {OURS: Contender(ours), **ctranslate2_peers(exported, job)}

    outputs = warm_up(contenders)
    references = [captions["de"][: len(lines)]]
    notes = {
        f"{name}'s BLEU": f"{sacrebleu.corpus_bleu(outputs[name], references).score:.2f}"
        for name in (OURS, "CTranslate2")
    }
    case = f"{precision}, {len(lines)} captions"
    race.times_only(f"{TABLES[singly]}, with a trained model", case, contenders, race.rounds, notes=notes)


@pytest.mark.parametrize("group", ["Supervised", "Zero-shot"])
def test_cost_of_int8(race, trained, captions, group):
    exact, rounded = (Translator.load(trained, device="cpu", precision=precision) for precision in ("fp32", "int8"))
    directions = [
        (source, target)
        for source, target in itertools.permutations(captions, 2)
        if (f"{source}-{target}" in exact.directions) == (group == "Supervised")
    ]

    def bleu(translator):
        return [
            sacrebleu.corpus_bleu(translator.translate(captions[source], to=target), [captions[target]]).score
            for source, target in directions
        ]

    before = bleu(exact)
    after = bleu(rounded)
    counts = {
        "fp32": f"{statistics.fmean(before):.2f}",
        "int8": f"{statistics.fmean(after):.2f}",
        "The greatest loss in one direction": f"{max(np.subtract(before, after)):.2f}",
    }
    race.counts("Mean BLEU of a trained model", f"{group}, {len(directions)} directions", counts)


class StepCounter:
    """Stands in for a GPU's recorder, and runs every step eagerly."""

    def __init__(self):
        self.captures = 0
        self.replays = 0
        self.operators = Operators()  # of the latest step that was captured

    def start_afresh(self):
        pass

    def warm_up(self, step):
        with Operators() as self.operators:
            step()

    def capture(self, step):
        self.captures += 1

        def replay():
            self.replays += 1
            step()

        return replay


@pytest.fixture
def count_gpu_route(race, monkeypatch):
    """Reports what `work` asks of a GPU. On a CPU it then takes the same code, but for the graphs themselves."""
    counter = StepCounter()
    monkeypatch.setattr(graphs, "recorder_for", lambda _: counter)
    monkeypatch.setattr(attention, "is_native", lambda *_: False)
    monkeypatch.setattr(reference, "best_of_rows", best.best_of_rows)
    monkeypatch.setattr("mnmt.decoding.translator.native_engine", lambda x, int8: TorchEngine(x, torch.float32))

    def count(case, work):
        with HostReads() as reads, mock.patch.object(reference, "advance", wraps=reference.advance) as steps:
            work()
        counts = {
            "Steps": steps.call_count,
            "Host reads a step": f"{reads.count / steps.call_count:.2f}",
            "Graphs captured": counter.captures,
            "Steps replayed": counter.replays,
            "Operator calls in a graph": counter.operators.calls.total(),
        }
        race.counts("The GPU's route, with its start-up check", case, counts)

    return count


def test_gpu_route(count_gpu_route, trained, captions):
    translator = Translator(Model.load(trained), torch.float32)
    lines = captions["en"]
    count_gpu_route(f"A trained model, {len(lines)} captions", lambda: translator.translate(lines, to="de", beam=BEAM))
