"""A graph's memory outlives every other graph's end. Without a GPU, torch's streams and pools are emulated."""

import contextlib
import gc

import pytest
import torch

import emulated_graphs
from mnmt.data.vocabulary import EOS
from mnmt.decoding.search import TorchEngine
from mnmt.support import graphs
from mnmt_kernels.decode.problem import Rules
from searches import random_batch, random_network, search

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def card(monkeypatch):
    return emulated_graphs.Card().install(monkeypatch) if DEVICE.type == "cpu" else None


class Product:
    """A replayed product whose long inner size makes cuBLAS use its workspace."""

    def __init__(self):
        self.graphs = graphs.Graphs(DEVICE, graphs.recorder_for(DEVICE), warning="{reason}")
        self.ones = torch.ones(2**14, 8, device=DEVICE)
        self.result = torch.zeros(8, 8, device=DEVICE)

    def check(self, value):
        self.graphs.run("product", self.step, torch.tensor(float(value)))
        assert self.graphs.recorder is not None
        assert (self.result == value * len(self.ones)).all()

    def step(self, value):
        self.result.copy_(self.ones.T @ (value * self.ones))


def translate(engine):
    return search(engine, random_batch(30, [2]), Rules(EOS, beam=1), [2])


def test_forty_engines_come_and_go_between_two_replays():
    trainer = Product()
    trainer.check(1)
    trainer.check(2)
    network = random_network(30, max_length=20).to(DEVICE)
    for _ in range(40):
        engine = TorchEngine(network, torch.float32)
        translate(engine)
        assert engine.has_graphs
    del engine
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**20, device=DEVICE) for _ in range(16)]  # they would get the memory that was freed
    trainer.check(3)
    assert not any(each.any() for each in bystanders)


def test_of_two_live_users_of_graphs_either_may_end():
    for leaving in (0, 1):
        both = [Product(), Product()]
        for each in both:
            each.check(1)
        both[leaving].graphs.drop()
        both[1 - leaving].check(2)
        both[leaving].check(3)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card would corrupt memory in silence")
def test_the_emulation_sees_a_freed_workspace(monkeypatch):
    monkeypatch.setattr(graphs, "_own_workspaces", contextlib.nullcontext)
    trainer, other = Product(), Product()
    trainer.check(1)
    other.check(1)
    other.graphs.drop()
    with pytest.raises(AssertionError, match="freed cuBLAS workspace"):
        trainer.check(2)


def test_a_failed_capture_leaves_the_generator_and_the_collector_as_they_were(card):
    torch.manual_seed(5)
    wanted = torch.rand(3, device=DEVICE)
    torch.manual_seed(5)
    with pytest.raises(RuntimeError):
        graphs.recorder_for(DEVICE).capture(lambda: torch.ones((), device=DEVICE).item())
    assert not (card and card.default_generators[0].state.is_capturing)
    assert torch.equal(torch.rand(3, device=DEVICE), wanted)
    assert gc.isenabled()
