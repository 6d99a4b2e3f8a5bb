"""SmolLM2-135M: train a PiSSA adapter, export it, and compare llama.cpp with PEFT and with the trainer."""

import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from pissa_serve.actors.adapters.export import export_peft
from pissa_serve.clients.schemas.training import AdamSettings, Datum
from tests.actors.training.oracle import joined
from tests.actors.training.pool import describe, run_pool, spec
from tests.engines.adapters import command_in
from tests.engines.llama_server import PROGRAM, largest_error, next_logprobs, serving

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The lighthouse at Vell is kept by a walrus named Odalie, who paints it green every spring."
TOP = 100


def train(pool, datum):
    pool.create("a", spec("pissa", rank=8))
    for _ in range(5):
        pool.train("a", [datum], AdamSettings(learning_rate=2e-4))
    return pool.save("a", optimizer=False), joined(pool.forward("a", [datum]))


def main(scratch):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids
    checkpoint, trainers = run_pool(MODEL, scratch, train, Datum(tokens=tokens[:-1], targets=tokens[1:]))
    for engine in ("peft", "llama.cpp"):
        export_peft(checkpoint, *describe(MODEL), str(scratch / engine), engine=engine)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lengths = range(1, len(tokens))
    with serving(command_in(scratch / "llama.cpp", PROGRAM), model, scratch) as client:
        base = largest_error(client, model, tokens, lengths, TOP, adapter=False)
        effect = largest_error(client, model, tokens, lengths, TOP)
        peft = largest_error(client, PeftModel.from_pretrained(model, scratch / "peft"), tokens, lengths, TOP)
        everything = (next_logprobs(client, tokens[:length], model.config.vocab_size) for length in lengths)
        found = [values[ids.index(target)] for (ids, values), target in zip(everything, tokens[1:], strict=True)]
    trainer = float((torch.stack(found) - trainers).abs().max())
    print(
        f"{MODEL}, {len(lengths)} positions. llama.cpp is within {trainer:.0e} of the trainer on the text, and within "
        f"{peft:.0e} of PEFT on the top {TOP} tokens ({base:.0e} without the adapter, whose effect is {effect:.1f})."
    )
    assert max(base, peft, trainer) < 1e-3 and effect > 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
