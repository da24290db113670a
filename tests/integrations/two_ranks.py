"""Run on two ranks by test_trainers.py. Each update must be that of one large batch."""

import copy
import sys
import warnings

import torch
import torch.distributed as dist
from by_hand import METHODS, collate_with_copies, compute, textbook
from one_update import check_evaluation, check_one_update, make_case
from small_models import CAUSAL_LMS, flat, gradient, make_examples, trainable
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from oracle import assert_near


def check_trainer(folder, method, family, *, lora, find_unused):
    model, options = make_case(method, family, lora)
    trainer = check_one_update(
        folder,
        method,
        model,
        make_examples(family, 8),
        options,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        ddp_backend="gloo",
        ddp_find_unused_parameters=find_unused,
    )
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)


def check_own_loop(method, family, wrap):
    """Two updates, because wrappers behave differently after their first."""
    model, options = make_case(method, family)
    examples = make_examples(family, 6)
    whole = copy.deepcopy(model)
    wanted = gradient(whole, textbook(method, whole, examples, **options).loss)
    tokens = sum(label != -100 for example in examples for label in example["labels"])

    wrapped = wrap(model)
    if "teacher" in options and wrap is not static_ddp:
        options["teacher"] = wrap(options["teacher"])
    batch = collate_with_copies(examples[dist.get_rank() :: 2])
    for _ in range(2):
        model.zero_grad()
        compute(method, wrapped, batch, normalizer=tokens / 2, **options).backward()
        gradients = [weight.grad for weight in trainable(model)]
        assert_near(flat(each.full_tensor() if wrap is not static_ddp else each for each in gradients), wanted, 2e-5)


def static_ddp(model):
    return DistributedDataParallel(model, static_graph=True)


def head_in_the_root(model, *units):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *units, model):
        fully_shard(unit, mesh=mesh)
    return model


def head_on_its_own(model):
    return head_in_the_root(model, model.lm_head)


def main(folder):
    warnings.filterwarnings("error", "mnmt", RuntimeWarning)  # everything here is fused
    for family, find_unused in (("mbart-50", True), ("t5-v1.1", True), ("t5", False)):
        check_trainer(folder, "crossconst", family, lora=False, find_unused=find_unused)
    check_evaluation(folder, "crossconst", "t5", make_examples("t5", 8), ddp_backend="gloo")
    for method in METHODS:
        check_trainer(folder, method, "llama", lora=False, find_unused=True)
        for family in CAUSAL_LMS:
            check_trainer(folder, method, family, lora=True, find_unused=False)
        check_own_loop(method, "cohere", static_ddp)
        check_own_loop(method, "gemma2", head_in_the_root)
        check_own_loop(method, "llama", head_on_its_own)
    print(f"checked on {dist.get_world_size()} processes")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1])
