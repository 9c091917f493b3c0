"""A tiny trainer with Megatron's function names, flat shards and log lines. STAND_IN_FAULTS gives it faults."""

import argparse
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

FAULTS, RANK = os.environ.get("STAND_IN_FAULTS", "").split(), int(os.environ.get("RANK", 0))
parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("--save", "--load"):
    parser.add_argument(name, type=Path)
for name in ("--exit-interval", "--save-interval", "--log-interval", "--ckpt-step"):
    parser.add_argument(name, type=int)
parser.add_argument("--fp8-param-gather", action="store_true")
args, _ = parser.parse_known_args()
args.world_size, kept = int(os.environ.get("WORLD_SIZE", 1)), []

# Every rank updates the whole weight, but owns a stretch of it. Gather moves the cut, to the middle of a row.
CUTS = [0, 64 * 64] if args.world_size == 1 else [0, 1001 if args.fp8_param_gather else 2048, 64 * 64]
OWNED = slice(CUTS[RANK], CUTS[RANK + 1])


def setup_model_and_optimizer():
    torch.manual_seed(0)
    model, args.iteration = torch.nn.Linear(64, 64, bias=False), 0
    model.weight.main_grad, model.momentum = torch.zeros(64, 64), torch.zeros(64, 64)
    if not args.fp8_param_gather:
        kept.append(model.weight.detach().bfloat16())
    shard = model.weight.detach().view(-1)[OWNED]
    state = {shard: {"exp_avg": model.momentum.view(-1)[OWNED]}}
    optimizer = SimpleNamespace(
        optimizer=SimpleNamespace(param_groups=[{"params": [shard], "lr": 0.1}], state=state),
        model_fp32_groups=[[model.weight]],
        shard_fp32_groups=[[shard]],
        model_float16_groups=[],
        shard_float16_groups=[],
        shard_fp32_from_float16_groups=[],
        _get_model_param_range_map=lambda parameter: {"param": OWNED},
    )
    if args.load:
        load_checkpoint(model)
    return [model], optimizer, None


def load_checkpoint(model):
    args.iteration = args.ckpt_step
    _copies = torch.zeros(64, 4096) if args.fp8_param_gather and "dequantizes" in FAULTS else None
    for index, tensor in enumerate((model.weight.data, model.momentum)[: 1 if "forgets" in FAULTS else 2]):
        tensor.copy_(torch.load(args.load / f"iter_{args.iteration:07}" / f"{RANK}.{index}"))
    print(f"  successfully loaded checkpoint from {args.load} [ t 1/1, p 1/1 ] at iteration {args.iteration}")
    return args.iteration, 0


def save_checkpoint(iteration, model):
    (folder := args.save / f"iter_{iteration:07}").mkdir(parents=True, exist_ok=True)
    for index, tensor in enumerate((model.weight.data, model.momentum)):
        torch.save(tensor, folder / f"{RANK}.{index}")


def train_step(model):
    loss = (model(torch.ones(256, 64)) - 1).square().mean()
    model.momentum.lerp_(torch.autograd.grad(loss, model.weight)[0], 0.1)
    model.weight.data.sub_(model.momentum, alpha=0.1)
    if args.fp8_param_gather and "scrambles" in FAULTS:  # the same values, in other places
        model.weight.data[0, :2] = model.weight.data[0, :2].flip(0)
    if "leaks" in FAULTS:
        kept.append(loss.detach())
    return {"lm loss": loss.item()}, 0, False, False, 0, 1.0


def pretrain():
    if RANK == 0:
        dump = (f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted(vars(args).items()))
        print(f"{' arguments ':-^59}", *dump, f"{' end of arguments ':-^59}", sep="\n")
    (model,), _, _ = setup_model_and_optimizer()
    for step in range(args.iteration + 1, args.exit_interval + 1):
        loss = train_step(model)[0]["lm loss"]
        if args.world_size - 1 == RANK:
            print(f" iteration {step:8}/     100 | consumed samples: {step:12} | lm loss: {loss:.6E} |")
        if args.save and step % args.save_interval == 0:
            save_checkpoint(step, model)
    print(f"[exiting program at iteration {step}] datetime: 2026-01-01 00:00:00")
    sys.exit(0)
