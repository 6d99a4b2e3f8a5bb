"""Training as the textbook has it: transformers' model with `W + s·(BA − B₀A₀)` for weights, and torch's AdamW."""

import torch
from torch.func import functional_call
from transformers import AutoModelForCausalLM


class AdamOracle:
    """torch's AdamW on the factors of a checkpoint."""

    def __init__(self, state):
        self.weights = {
            k.removesuffix(".weight"): t.clone().requires_grad_() for k, t in state.items() if k.endswith(".weight")
        }
        self.starts = {k: t for k, t in state.items() if k.endswith(".start")}
        self.optimizer = torch.optim.AdamW(self.weights.values(), foreach=False)

    def step(self, adam):
        self.optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), adam.grad_clip_norm or torch.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def take_gradients(self, state):
        for name, weight in self.weights.items():
            weight.grad = state[f"{name}.grad"].clone()

    def state(self):
        state = dict(self.starts)
        for name, weight in self.weights.items():
            kept = self.optimizer.state[weight]
            state |= {f"{name}.weight": weight.detach(), "step": kept["step"]}
            state |= {f"{name}.{moment}": kept[moment] for moment in ("exp_avg", "exp_avg_sq")}
        return state


class ModelOracle(AdamOracle):
    def __init__(self, folder, state, scale):
        super().__init__(state)
        self.scale = scale
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def logprobs(self, data):
        weights, scores = self.merged(), []
        for datum in data:
            logits = functional_call(self.model, weights, torch.tensor([datum.tokens]), tie_weights=False).logits[0]
            scores.append(logits.log_softmax(-1).gather(1, torch.tensor(datum.targets)[:, None])[:, 0])
        return torch.cat(scores)

    def backward(self, data):
        logprobs = self.logprobs(data)
        loss = -(logprobs * torch.tensor([w for datum in data for w in datum.weights])).sum()
        loss.backward()
        return loss.item(), logprobs.detach()

    def merged(self):
        weights = {name: p.clone() for name, p in self.model.named_parameters(remove_duplicate=False)}
        for name, (a, b) in factor_names(self.weights).items():
            update = self.weights[b] @ self.weights[a]
            if self.starts:
                update = update - self.starts[f"{b}.start"] @ self.starts[f"{a}.start"]
            weight_of(weights, name).add_(self.scale * update)
        return weights


def factor_names(names):
    """Each projection's A and B among these `{module}.lora_{A,B}`. An expert that lacks one takes its layer's."""
    pairs = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        block, a, b = module.rsplit(".", 2)[0], f"{module}.lora_A", f"{module}.lora_B"
        if not module.rpartition(".")[0].endswith(".experts"):
            pairs[module] = (
                a if a in names else f"{block}.gate_up_proj.lora_A",
                b if b in names else f"{block}.down_proj.lora_B",
            )
    return pairs


def weight_of(parameters, projection):
    """A view of one projection in transformers' parameters, where experts are fused."""
    if ".experts." not in projection:
        return parameters[f"{projection}.weight"]
    block, expert, target = projection.rsplit(".", 2)
    if f"{block}.down_proj_bias" in parameters:  # gpt-oss
        return parameters[f"{block}.{target}"][int(expert)].T
    if target == "down_proj":
        return parameters[f"{block}.down_proj"][int(expert)]
    gate_up = parameters[f"{block}.gate_up_proj"][int(expert)]
    return gate_up[: len(gate_up) // 2] if target == "gate_proj" else gate_up[len(gate_up) // 2 :]


def joined(result):
    return torch.frombuffer(bytearray(result.logprobs), dtype=torch.float32)
