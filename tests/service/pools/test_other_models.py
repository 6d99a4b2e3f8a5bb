"""A pool on a model without a Megatron family."""

import pytest
import torch
from peft import PeftModel

from pissa_serve.clients.errors import InvalidRequestError, LayoutError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.pool_plan import plan_pool
from tests.actors.training.other_models import load, other_model, scores
from tests.actors.training.pool import batch
from tests.service.pools.training import train
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("setting", "error", "reason"),
    [
        ({"tp": 2}, LayoutError, "tp=2"),
        ({"pp": 2}, LayoutError, "pp=2"),
        ({"ep": 2}, LayoutError, "ep=2"),
        ({"etp": 2}, LayoutError, "etp=2"),
        ({"kernels": "transformer-engine"}, InvalidRequestError, "kernels=transformer-engine"),
        ({"max_sequence_tokens": 257}, InvalidRequestError, "has 256 positions"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused_by_name(setting, error, reason):
    with pytest.raises(error, match=reason):
        plan_pool(PoolRequest(model=str(other_model("gpt2")), **setting))


def test_only_a_table_of_positions_limits_sequences():
    assert plan_pool(PoolRequest(model=str(other_model("llama")), max_sequence_tokens=99, ranks=2)).facts.layout.dp == 2
    folder = tiny_model("roberta", is_decoder=True, pad_token_id=1)
    longest, model = plan_pool(PoolRequest(model=str(folder))).settings.max_sequence_tokens, load(folder)
    model(input_ids=torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(input_ids=torch.full((1, longest + 1), 5))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@torch.no_grad()
def test_it_trains_comes_back_samples_and_exports(server, client, tmp_path):
    folder, data = other_model("gpt2"), batch(0)
    pool = server.admin.start_pool(folder, name="whole")
    try:
        adapter = client.create_adapter("whole", rank=4, init="pissa")
        train(adapter, data)
        trained = adapter.forward(data).result().logprobs
        server.admin.stop_pool(pool.id)
        pool = server.admin.start_pool(folder, name="whole")
        assert adapter.forward(data).result().logprobs == trained
        with pytest.raises(InvalidRequestError, match="at most 256"):
            adapter.forward(batch(0, (257,))).result()
        [drawn] = adapter.sampler().sample([5, 17], max_tokens=6, temperature=0, ignore_eos=True).result().samples
        exported = PeftModel.from_pretrained(load(folder), adapter.export(tmp_path / "lora")).eval()
    finally:
        server.admin.stop_pool(pool.id)
    trained = torch.tensor([logprob for row in trained for logprob in row])
    assert (trained - scores(load(folder), data)).abs().mean() > 0.01
    torch.testing.assert_close(scores(exported, data), trained, rtol=0, atol=1e-4)
    assert exported(input_ids=torch.tensor([[5, 17, *drawn.tokens[:-1]]])).logits[0, 1:].argmax(1).tolist() == list(
        drawn.tokens
    )
