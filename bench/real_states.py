"""Real models' hidden states and output layers, and the losses on them that each get a process of their own."""

import dataclasses
import functools
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import peers
from loss_cases import states_and_weight
from measure import Contender, seconds
from mnmt import losses
from mnmt_kernels.matmul import products

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from multi30k import read_pairs

#: Each model's name on the hub, and the rows to take.
MODELS = {"GPT-2": ("openai-community/gpt2", 2048), "XLM-R large": ("FacebookAI/xlm-roberta-large", 1024)}
K, TEMPERATURE = 64, 2.0
_LENGTH = 128
_MASKED_EVERY = 3


@torch.no_grad()
def save(model_name: str, multi30k: str, path: Path, is_tiny: bool) -> None:
    """Two passes with their own dropout, in bfloat16. The second is also the teacher of which the best are kept."""
    if is_tiny:
        (a, b, weight), target = states_and_weight(32, 64, 800, torch.bfloat16, sides=2)
        tensors = {"a": a, "b": b, "weight": weight, "target": target}
    else:
        tensors = _of_model(*MODELS[model_name], Path(multi30k))
    top = losses.linear_top_k(tensors["b"], tensors["weight"], K, bias=tensors.get("bias"), temperature=TEMPERATURE)
    save_file({name: tensor.detach().clone() for name, tensor in (tensors | top._asdict()).items()}, path)


def _of_model(name: str, rows: int, multi30k: Path) -> dict[str, torch.Tensor]:
    """A causal model predicts every token of the English captions, and a masked one every third."""
    import transformers  # which the timed processes do without

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=10**6)
    text = torch.tensor(tokenizer(" ".join(pair.source for pair in read_pairs(multi30k)[:600]))["input_ids"])
    if tokenizer.mask_token_id is None:
        auto, tokens, target, chosen = transformers.AutoModelForCausalLM, text[:rows], text[1 : rows + 1], slice(None)
    else:
        auto, tokens, chosen = (
            transformers.AutoModelForMaskedLM,
            text[: _MASKED_EVERY * rows],
            slice(1, None, _MASKED_EVERY),
        )
        target = tokens[chosen].clone()
        tokens[chosen] = tokenizer.mask_token_id
    model = auto.from_pretrained(name, dtype=products.product_dtype(torch.device("cpu"), torch.bfloat16)).train()
    layer = model.get_output_embeddings()
    layer.forward = lambda hidden: hidden  # so the model's logits are that layer's input
    a, b = (model(tokens.view(-1, _LENGTH)).logits.flatten(0, 1)[chosen] for _ in range(2))
    tensors = {"a": a, "b": b, "weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
    return {name: tensor.bfloat16() for name, tensor in tensors.items()} | {"target": target}


def loss_of(name: str, given: dict[str, torch.Tensor], **options) -> torch.Tensor:
    """Of the tensors that `save` wrote."""
    a, weight, target = given["a"], given["weight"], given["target"]
    options["bias"] = given.get("bias")
    if name == "CE":
        return losses.linear_cross_entropy(a, weight, target, **options)
    if name == "CrossConST":
        options |= {"alpha": peers.ALPHA, "label_smoothing": peers.SMOOTHING}
        return losses.linear_crossconst_loss(a, given["b"], weight, target, **options)
    top = (given["indices"], given["log_probs"])
    return losses.linear_top_k_distillation_loss(a, weight, *top, target, temperature=TEMPERATURE, **options)


def leaves_of(name: str, given: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Those that get a gradient: the hidden states first, and the weight last."""
    names = ["a", "b", "bias", "weight"] if name == "CrossConST" else ["a", "bias", "weight"]
    return [given[each].requires_grad_() for each in names if each in given]


@dataclasses.dataclass(frozen=True)
class Turn:
    """A contender. Calling it times a forward and a backward, in a process that runs nothing else."""

    path: Path
    loss: str
    dense: bool = False
    compiled: bool = False  # the textbook loss, and not mnmt's
    has_bfloat16: bool = True  # if not, mnmt takes the chip to lack such instructions
    only_avx2: bool = False

    def __call__(self) -> float:
        return seconds(_contender(self))


@functools.cache
def _contender(turn: Turn) -> Contender:
    if not turn.has_bfloat16:
        products._cpu_has_bfloat16 = lambda: False
    if turn.only_avx2:
        os.environ.update(MNMT_CPU_ISA="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2")
    given = load_file(turn.path)
    leaves = leaves_of(turn.loss, given)
    loss = functools.partial(loss_of, turn.loss, given, dense=turn.dense)
    if turn.compiled:
        fast = products.product_dtype(torch.device("cpu"), torch.bfloat16)  # as in bench_linear.py

        @torch.compile(fullgraph=True)
        def loss() -> torch.Tensor:
            layer = [given[name].to(fast) for name in ("weight", "bias") if name in given]
            a = F.linear(given["a"].to(fast), *layer)
            if turn.loss == "CE":
                return F.cross_entropy(a.float(), given["target"])
            return peers.textbook(a, F.linear(given["b"].to(fast), *layer), given["target"])

    return Contender(lambda: torch.autograd.grad(loss(), leaves))
