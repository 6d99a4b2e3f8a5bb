"""`adapter_config.json` as PEFT means it. An option passes only if it is known to leave `W + s·B·A` as it is."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pissa_serve.actors.adapters.peft_patterns import Patterns
from pissa_serve.clients.errors import ArtifactError

HARMLESS_OPTIONS = frozenset(
    {
        # Records.
        *("peft_type", "peft_version", "task_type", "auto_mapping", "revision", "inference_mode"),
        # What is adapted, and what is saved beside it. The saved tensors say the same, and each of them is checked.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("modules_to_save", "bias", "ensure_weight_tying"),
        # These act only during training, or only together with an option or an initialization that is refused.
        *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    }
)
HARMLESS_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Those that leave the base's weights as they are."""
MERGE_ADVICE = "Merge the adapter into its model with PEFT's merge_and_unload(), and use the result as a model."
Positive = Annotated[float, Field(gt=0)]


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: Positive = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Positive] | None = None
    alpha_pattern: dict[str, Positive] | None = None
    target_parameters: list[str] | None = None
    init_lora_weights: bool | str | None = True
    base_model_name_or_path: str | None = None


KNOWN_OPTIONS = HARMLESS_OPTIONS | _Fields.model_fields.keys()


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any], url: str) -> None:
        if str(fields.get("peft_type")).upper() != "LORA":
            raise ArtifactError(f"Only LoRA adapters can be loaded, and peft_type is {fields.get('peft_type')!r:.50}.")
        if used := [option for option, value in fields.items() if value and option not in KNOWN_OPTIONS]:
            raise ArtifactError(
                f"The adapter uses {used[0][:100]!r}, which is not supported. {MERGE_ADVICE} If it is only a note, "
                f"remove it from {url}."
            )
        try:
            self._fields = known = _Fields.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise ArtifactError(f"{url} has a bad {first['loc'][0]}: {first['msg']}.") from None
        self.base_name = known.base_model_name_or_path or ""
        self.init = str(known.init_lora_weights).lower()
        if self.init not in HARMLESS_INITS and not self.says_pissa:
            raise ArtifactError(
                f"The adapter was initialized with {self.init[:50]!r}, so it may belong to a changed base. Convert it "
                "to a plain LoRA with PEFT's path_initial_model_for_weight_conversion."
            )
        self._ranks = Patterns("rank_pattern", known.rank_pattern or {}, known.r)
        self._alphas = Patterns("alpha_pattern", known.alpha_pattern or {}, known.lora_alpha)

    @property
    def says_pissa(self) -> bool:
        """Whether PEFT would split the base again on loading. Many PiSSA adapters are saved without that."""
        return re.fullmatch(r"pissa(_niter_\d{1,9})?", self.init) is not None

    def may_adapt(self, parameter: str) -> bool:
        named = self._fields.target_parameters
        return not named or any(f".{parameter}".endswith(f".{name}") for name in named)

    def rank(self, module: str) -> float:
        return self._ranks.value(module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self._alphas.value(module) / (math.sqrt(rank) if self._fields.use_rslora else rank)
