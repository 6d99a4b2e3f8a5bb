"""A plan as text."""

from pissa_serve.clients.cli.display import show_table
from pissa_serve.clients.schemas.lora import left_out_notice
from pissa_serve.service.base.memory.fit import SERVER_BYTES, Option
from pissa_serve.service.base.memory.hardware import gib
from pissa_serve.service.commands.plan.answer import Plan

SHOWN_LAYOUTS = 8
_PARTS = ("runtime", "base", "adapters", "activations", "cache", "total")


def show_plan(plan: Plan) -> None:
    stored = f", dequantized from {plan.quantization}" if plan.quantization else ""
    adapters = f"{plan.tenants:,} adapter{'s' * (plan.tenants > 1)} of rank {plan.rank}"
    print(f"{plan.model}: {plan.model_type} in {plan.dtype}{stored}, on {plan.runtime}")
    verdict = "Fits" if plan.fits else "Does not fit"
    print(f"{verdict} in {plan.hardware}, with {adapters} and sequences of {plan.sequence_tokens:,} tokens.")
    if plan.left_out:
        print(left_out_notice(plan.left_out, plan.rank))
    print(f"\n{'Each rank, at' if plan.fits else 'The least that a rank needs, at'} {_described(plan.best)}:")
    rows = [(_span(*rank.ranks), *(gib(getattr(rank, part)) for part in _PARTS)) for rank in plan.best.memory]
    show_table([("RANKS", *map(str.upper, _PARTS)), *rows])
    print()
    if not plan.fits:
        print(_advice(plan))
        return
    layouts = [
        (
            _described(each),
            f"{each.tenants_on_device:,}",
            f"{each.budgets.micro_batch_tokens:,}",
            f"{each.budgets.cache_tokens:,}",
        )
        for each in plan.layouts[:SHOWN_LAYOUTS]
    ]
    show_table([("LAYOUTS THAT FIT", "TENANTS ON THE DEVICE", "MICRO-BATCH TOKENS", "CACHE TOKENS"), *layouts])
    if len(plan.layouts) > SHOWN_LAYOUTS:
        print(f"--json lists all {len(plan.layouts)}.")
    print(f"\nRun: {plan.command}")


def _advice(plan: Plan) -> str:
    if plan.hardware.gpus:
        lines = ["A pool also keeps a tenth of what the base leaves, and room for the head's logits."]
    else:
        lines = [f"The server's own processes take {gib(SERVER_BYTES)} more. For GPUs, give --gpus and --gpu-gib."]
    if plan.gpus_needed:
        lines.append(f"It fits on {plan.gpus_needed} such GPUs.")
    if plan.runtime == "transformers":
        lines.append("Each rank holds this model whole, so more GPUs do not help.")
    largest = max(plan.best.memory, key=lambda rank: rank.total)
    if largest.runtime + largest.base < plan.hardware.memory_bytes:
        lines.append("The base alone fits. Try a lower --rank, --expert-rank, --tenants or --sequence-tokens.")
    return "\n".join(lines)


def _described(option: Option) -> str:
    return f"{option.layout}{', recomputing' * option.recompute}"


def _span(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)
