"""The choice of a device and a precision, on stand-ins for cards."""

import pytest
import torch

from mnmt import MnmtError
from mnmt.support import devices

CARD = torch.device("cuda")


def stand_in_for_a_card(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


def test_an_a100_computes_in_bf16(monkeypatch):
    stand_in_for_a_card(monkeypatch, "A100", (8, 0))
    assert devices.choose_dtype("auto", CARD) == devices.choose_dtype("bf16", CARD) == torch.bfloat16


def test_a_v100_refuses_bf16_and_takes_what_the_error_advises(monkeypatch):
    stand_in_for_a_card(monkeypatch, "V100", (7, 0))
    with pytest.raises(MnmtError, match="V100 has no bf16 arithmetic; use fp16 or auto"):
        devices.choose_dtype("bf16", CARD)
    assert devices.choose_dtype("auto", CARD) == devices.choose_dtype("fp16", CARD) == torch.float16


def test_unknown_names():
    with pytest.raises(MnmtError, match="precision must be auto, fp32, bf16, fp16; got 'half'"):
        devices.choose_dtype("half", torch.device("cpu"))
    for name in ("gpu", "cuda:99"):
        with pytest.raises(MnmtError, match=f"cannot use device '{name}'"):
            devices.choose_device(name)
