"""The notes in `residual/` and `adapter/` that say what pairs with what."""

import re
from collections.abc import Iterator

from pissa_serve.actors.formats.peft_names import tower_warning
from pissa_serve.actors.formats.residuals import ORIGINAL_LABEL, RESIDUAL_TITLE
from pissa_serve.actors.pissa.plan import InitPlan


def residual_readme(plan: InitPlan, fingerprint: str) -> bytes:
    lead = (
        "**This is not a usable model by itself.** The largest singular components of its projections were moved into "
        "the adapter in `../adapter`. With that adapter, or one trained from it, it is complete again."
    )
    return _readme(RESIDUAL_TITLE, lead, plan, fingerprint)


def adapter_readme(plan: InitPlan, fingerprint: str) -> bytes:
    if plan.residual is None:
        lead = (
            "An ordinary LoRA that has not been trained: A holds top right singular vectors, and B is zero. "
            "**Load it onto the original model,** never onto a PiSSA residual."
        )
        return _readme("LoRA adapter with an orthonormal start", lead, plan, fingerprint)
    lead = (
        "**Load this adapter onto `../residual`, never onto the original model,** which still has the components that "
        "the adapter holds. With the adapter switched off you get the residual, not the original."
    )
    return _readme("PiSSA adapter", lead, plan, fingerprint)


def _readme(title: str, lead: str, plan: InitPlan, fingerprint: str) -> bytes:
    revision = f" at commit {_literal(plan.source.revision)}" if plan.source.revision else ""
    notes = "".join(f"\n- {note}" for note in _notes(plan))
    base, location = ("residual", '"residual"') if plan.residual else ("original", "ORIGINAL_MODEL")
    if warning := tower_warning(plan.projections):
        lead += f"\n\n{warning}"
    return f"""\
# {title}

{lead}

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

{base} = AutoModelForCausalLM.from_pretrained({location})
model = PeftModel.from_pretrained({base}, "adapter", is_trainable=True)
```

- {ORIGINAL_LABEL}: {_literal(plan.source.name)}{revision}. Its licence applies.{notes}
- Fingerprint of its weights: `{fingerprint}`
- Rank {plan.settings.rank}, scale {plan.settings.scale:g}, {len(plan.projections):,} matrices.

`../manifest.json` has the settings and the hash of every file.
""".encode(errors="replace")


def _notes(plan: InitPlan) -> Iterator[str]:
    if plan.residual and plan.source.quantization:
        yield f"Its {plan.source.quantization} weights were dequantized. The residual is in {plan.dtype}."
    if plan.quantized_share is not None:
        experts = " Routed experts are among the rest." if plan.routed else ""
        yield (
            f"{plan.quantized_share:.0%} of the residual's weights are in NF4, and loading it needs bitsandbytes."
            f"{experts} With the adapter it is near the original, not equal to it."
        )
    if plan.settings.expert_sharing != "none":
        yield "A layer's experts start with one factor in common. PEFT gives each a copy, and trains them apart."


def _literal(text: str) -> str:
    """A Markdown code span that the text cannot end."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
