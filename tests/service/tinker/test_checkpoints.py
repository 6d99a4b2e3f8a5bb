"""Saving, resuming, listing, downloading and deleting through the unmodified SDK."""

import copy
from datetime import timedelta

import pyrage
import pytest
import tinker
from click.testing import CliRunner
from peft import PeftModel
from tinker.cli.__main__ import main_cli

from pissa_serve.service.records.tables import now
from pissa_serve.service.records.tinker_tables import LinkRow
from tests.service.tinker.user import assert_same_model, base_model, fetch, pissa_oracle, train_both

WEIGHTS = "adapter_model.safetensors"


def test_a_run_resumes_with_and_without_adams_state(user):
    trainer, oracle = user.pissa_trainer(), pissa_oracle()
    train_both(trainer, oracle, 0, 1)
    path = trainer.save_state("two").result().path
    assert path == f"tinker://{trainer.model_id}/weights/two"
    user.native.adapter(user.adapter(trainer).id).delete()
    train_both(user.service.create_training_client_from_state_with_optimizer(path).result(), copy.deepcopy(oracle), 2)
    oracle.forget_moments()
    train_both(user.service.create_training_client_from_state(path).result(), oracle, 2)
    with pytest.raises(tinker.UnprocessableEntityError, match="cannot go on as lora"):
        user.service.create_training_client_from_state(path, user_metadata={"init": "lora"}).result()


def test_a_run_starts_from_an_init_job_or_a_native_checkpoint(user, finished_job):
    job, key = finished_job
    with tinker.ServiceClient(base_url=user.server.url, api_key=key) as service:
        train_both(service.create_training_client_from_state(job.id).result(), pissa_oracle(), 0)
    saved = user.native.create_adapter(user.model, rank=4, init="pissa").save().result()
    train_both(user.service.create_training_client_from_state(saved.id).result(), pissa_oracle(), 0)


def test_checkpoints_are_listed_replaced_and_deleted(user):
    rest, trainer = user.rest, user.trainer(train_mlp=False, user_metadata={"purpose": "é"})
    first = trainer.save_state("é.1", user_metadata={"note": "old"}).result().path
    with pytest.raises(tinker.RequestFailedError, match="overwrite"):
        trainer.save_state("é.1").result()
    trainer.save_state("é.1", overwrite=True, user_metadata={"note": "new"}).result()
    second = trainer.save_weights_for_sampler("é.1", ttl_seconds=600).result().path
    trainer.save_weights_and_get_sampling_client().result()

    sampler, state = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert (state.tinker_path, state.user_metadata, state.expires_at) == (first, {"note": "new"}, None)
    assert (sampler.tinker_path, sampler.checkpoint_type) == (second, "sampler")
    assert abs(sampler.expires_at - sampler.time - timedelta(seconds=600)) < timedelta(seconds=60)
    page = rest.list_user_checkpoints(limit=1, offset=1).result()
    assert (page.checkpoints, page.cursor.total_count) == ([state], 2)
    (run,) = rest.list_training_runs().result().training_runs
    assert run == rest.get_training_run_by_tinker_path(first).result()
    assert (run.base_model, run.lora_rank, run.user_metadata) == (user.model, 4, {"purpose": "é"})
    assert (run.last_checkpoint, run.last_sampler_checkpoint) == (state, sampler)
    info = rest.get_weights_info_by_tinker_path(first).result()
    assert (info.lora_rank, info.train_attn, info.train_mlp, info.train_unembed) == (4, True, False, True)

    rest.set_checkpoint_ttl_from_tinker_path(second, None).result()
    rest.delete_checkpoint_from_tinker_path(first).result()
    assert rest.list_user_checkpoints().result().checkpoints == [sampler.model_copy(update={"expires_at": None})]
    with pytest.raises(tinker.NotFoundError, match="no checkpoint"):
        user.service.create_training_client_from_state(first).result()
    assert "'audit' is not supported" in user.request("GET", "/audit").text


def test_the_sdks_command_downloads_a_training_checkpoint(user, tmp_path):
    trainer = user.pissa_trainer()
    train_both(trainer, pissa_oracle(), 0)
    arguments = ["checkpoint", "download", trainer.save_state("a").result().path, "--output", str(tmp_path)]
    result = CliRunner().invoke(main_cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (weights,) = tmp_path.rglob(WEIGHTS)
    assert_same_model(trainer, PeftModel.from_pretrained(base_model(), weights.parent))
    assert "after 1 optimizer step." in (weights.parent / "README.md").read_text()


def test_a_url_gives_one_file_until_it_expires_or_the_file_is_deleted(user):
    trainer, identity = user.trainer(), pyrage.x25519.Identity.generate()
    plain = trainer.save_weights_external("plain").result().path
    sealed = (
        trainer.save_weights_external("sealed", age_encryption_recipients=[str(identity.to_public())]).result().path
    )
    url = user.rest.get_external_weights_urls(plain).result().urls[WEIGHTS]
    sealed_url = user.rest.get_external_weights_urls(sealed).result().urls[f"{WEIGHTS}.age"]
    content = fetch(url).raise_for_status().content
    assert pyrage.decrypt(fetch(sealed_url).content, [identity]) == content
    assert fetch(url, headers={"Range": "bytes=8-15"}).content == content[8:16]
    for wrong in (url[:-1], f"{url}/adapter_config.json", f"{url}%2F..%2F..%2Fv1%2Fadapters"):
        assert fetch(wrong).status_code == 404

    user.rest.delete_checkpoint_from_tinker_path(sealed).result()
    assert (fetch(sealed_url).status_code, fetch(url).status_code) == (404, 200)
    user.backdate(LinkRow, LinkRow.tenant == user.adapter(trainer).tenant, expires=now())
    assert fetch(url).status_code == 404
