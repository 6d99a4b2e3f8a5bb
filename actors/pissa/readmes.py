"""The notes in `residual/` and `adapter/` that say what pairs with what."""

import re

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
    lead = (
        "**Load this adapter onto `../residual`, never onto the original model,** which still has the components that "
        "the adapter holds. With the adapter switched off you get the residual, not the original."
    )
    return _readme("PiSSA adapter", lead, plan, fingerprint)


def _readme(title: str, lead: str, plan: InitPlan, fingerprint: str) -> bytes:
    revision = f" at commit {_literal(plan.source.revision)}" if plan.source.revision else ""
    quantization = plan.source.quantization
    dequantized = (
        f"\n- Its {quantization} weights were dequantized. The residual is in {plan.dtype}." if quantization else ""
    )
    if warning := tower_warning(plan.projections):
        lead += f"\n\n{warning}"
    return f"""\
# {title}

{lead}

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

residual = AutoModelForCausalLM.from_pretrained("residual")
model = PeftModel.from_pretrained(residual, "adapter", is_trainable=True)
```

- {ORIGINAL_LABEL}: {_literal(plan.source.name)}{revision}. Its licence applies.{dequantized}
- Fingerprint of its weights: `{fingerprint}`
- Rank {plan.settings.rank}, scale {plan.settings.scale:g}, {len(plan.projections):,} matrices.

`../manifest.json` has the settings and the hash of every file.
""".encode(errors="replace")


def _literal(text: str) -> str:
    """A Markdown code span that the text cannot end."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
