"""Train an init job's adapter with stock PEFT under torch's FSDP2. It needs nothing from pissa-serve.

pissa init HuggingFaceTB/SmolLM2-135M --rank 32 --output out/smol
torchrun --nproc-per-node 2 examples/fsdp.py out/smol --save out/smol-trained
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXTS = [
    "The ferry leaves at seven.",
    "In winter there is one boat a day, and the post comes with it.",
    "Tickets are sold on board.",
    "Bicycles travel free, but a car must be booked a week ahead.",
    "The crossing takes an hour and a half.",
    "Dogs stay on the upper deck.",
    "No boat sails in a gale.",
    "The last one returns at six, so do not miss it.",
]


def load_sharded(artifact: Path) -> PeftModel:
    # The residual and the adapter belong together: on the original model the adapter would count twice.
    residual = AutoModelForCausalLM.from_pretrained(artifact / "residual")
    model = PeftModel.from_pretrained(residual, artifact / "adapter", is_trainable=True, torch_device="cpu")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in residual.modules():
        if type(module).__name__ in residual._no_split_modules:  # the decoder's layers
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def train(artifact: Path, steps: int, learning_rate: float, save: Path | None = None) -> list[float]:
    """Every rank calls this. It gives the mean loss per token over all ranks, before each step."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks > len(TEXTS):
        raise SystemExit(f"There are {len(TEXTS)} texts, and each of the {ranks} ranks needs one.")
    model = load_sharded(artifact)
    tokenizer = AutoTokenizer.from_pretrained(artifact / "residual")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    everything = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt").to(DEVICE)
    tokens = everything.attention_mask[:, 1:].sum()
    ids, mask = everything.input_ids[rank::ranks], everything.attention_mask[rank::ranks]
    labels = ids.masked_fill(mask == 0, -100)

    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    # Weight decay would shrink the model's own top components, which the adapter holds.
    optimizer = torch.optim.AdamW(trainable.values(), lr=learning_rate, weight_decay=0)
    losses = []
    for _ in range(steps):
        loss = model(input_ids=ids, attention_mask=mask, labels=labels, num_items_in_batch=tokens, use_cache=False).loss
        (loss * ranks).backward()  # FSDP averages the ranks' gradients, and these shares of the loss must add up
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item())

    if save:
        whole = {name: parameter.detach().full_tensor().cpu() for name, parameter in trainable.items()}
        if rank == 0:
            model.save_pretrained(save, state_dict=whole, save_embedding_layers=False)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path, help="the folder that `pissa init` wrote")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--save", type=Path, help="a folder for the trained adapter, which belongs on the residual")
    arguments = parser.parse_args()
    if not (arguments.artifact / "manifest.json").is_file():
        parser.error(f"{arguments.artifact} has no manifest.json, so it is not a finished artifact")
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            parser.error("start it with torchrun")
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    losses = train(arguments.artifact, arguments.steps, arguments.learning_rate, arguments.save)
    if dist.get_rank() == 0:
        for step, loss in enumerate(losses):
            print(f"step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
