"""Identity, publishing, copying and the end of runs, through the unmodified SDK."""

from pathlib import Path

import pyrage
import pytest
import tinker

from pissa_serve.clients.errors import InvalidRequestError, QuotaError
from tests.ray_cluster import eventually
from tests.service.tinker.user import User, assert_same_model, fetch, pissa_oracle, train_both


def test_whoami_names_the_tenant_and_its_token_ends_with_its_key(user):
    key = user.server.new_key()
    me = tinker.RestClient(base_url=user.server.url, api_key=key.key).whoami().result()
    assert (me.user_urn, me.org_urn) == (f"pissa:tenant:{key.tenant}", f"tml:organization:{key.tenant}")
    token = user.request("POST", "/auth/token", key.key).json()["jwt"]
    assert user.request("GET", "/sessions", token).status_code == 200
    assert user.request("GET", "/sessions", token.rpartition(".")[0] + ".").status_code == 401
    user.server.admin.revoke_key(key.id)
    assert user.request("GET", "/sessions", token).status_code == 401


def test_a_published_checkpoint_is_anybodys_to_use_and_a_copy_outlives_it(user):
    trainer, oracle = user.pissa_trainer(), pissa_oracle()
    train_both(trainer, oracle, 0)
    path, export = trainer.save_state("a").result().path, trainer.save_weights_external("a").result().path
    with User(user.server) as other:
        project = other.native.usage().caller
        with pytest.raises(tinker.NotFoundError):
            other.rest.copy_weights(path, project).result()
        for each in (path, export):
            user.rest.publish_checkpoint_from_tinker_path(each).result()
        assert [each.public for each in user.rest.list_user_checkpoints().result().checkpoints] == [True, True]
        assert other.rest.list_user_checkpoints().result().checkpoints == []
        assert_same_model(other.service.create_training_client_from_state(path).result(), oracle.model)
        url = other.rest.get_external_weights_urls(export).result().urls["adapter_config.json"]
        assert fetch(url).json()["r"] == 8
        user.rest.unpublish_checkpoint_from_tinker_path(export).result()
        assert fetch(url).status_code == 404
        for change in (other.rest.delete_checkpoint_from_tinker_path, other.rest.unpublish_checkpoint_from_tinker_path):
            with pytest.raises(tinker.PermissionDeniedError):
                change(path).result()
        with pytest.raises(tinker.PermissionDeniedError):
            other.rest.set_checkpoint_ttl_from_tinker_path(path, 3600).result()
        with pytest.raises(tinker.UnprocessableEntityError, match=f"TINKER_PROJECT_ID to {project}"):
            other.rest.copy_weights(path, "archive").result()

        copy = other.rest.copy_weights(path, project).result()
        [stored] = other.native.list_checkpoints()
        user.rest.delete_checkpoint_from_tinker_path(path).result()
        train_both(other.service.create_training_client_from_state_with_optimizer(copy).result(), oracle, 1)
        other.rest.delete_checkpoint_from_tinker_path(copy).result()
        eventually(lambda: not Path(stored.location, "checkpoint.json").exists())


@pytest.mark.records
def test_another_tenant_can_neither_take_a_runs_path_nor_break_its_lists(user):
    trainer = user.trainer()
    path = trainer.save_state("a").result().path
    with User(user.server) as other:
        namesake = other.native.create_adapter(other.model, rank=2, name=trainer.model_id)
        save = {"model_id": trainer.model_id, "seq_id": 1, "path": "b"}
        assert other.request("POST", "/save_weights", json=save).status_code == 404
        with pytest.raises(InvalidRequestError, match="reserved"):
            namesake.save("b", metadata={"tinker.run": trainer.model_id})
        with pytest.raises(InvalidRequestError, match="NUL"):
            other.native.share(odd := namesake.save("b", metadata={"note": "a\0b"}).result(), "*")
        assert [each.tinker_path for each in user.rest.list_user_checkpoints().result().checkpoints] == [path]
        other.native.delete_checkpoint(odd)
    recipients = [str(pyrage.x25519.Identity.generate().to_public())]
    sealed = trainer.save_weights_external("sealed", age_encryption_recipients=recipients).result().path
    with pytest.raises(tinker.UnprocessableEntityError, match="encrypted only"):
        user.rest.publish_checkpoint_from_tinker_path(sealed).result()


def test_runs_of_ended_sessions_are_pruned_and_their_checkpoints_stay(user):
    with tinker.ServiceClient(base_url=user.server.url, api_key=user.key) as earlier:
        ended = earlier.create_lora_training_client(user.model, rank=2).result()
        path, doomed = ended.save_state("a").result().path, user.adapter(ended)
    user.trainer(), user.native.create_adapter(user.model, rank=2)
    user.server.admin.set_tenant(doomed.tenant, max_adapters=3)
    with pytest.raises(QuotaError, match="pissa adapters prune"):
        user.native.create_adapter(user.model, rank=2)
    assert user.native.prune_adapters() == (doomed.id,)
    eventually(lambda: len(user.native.list_adapters()) == 2)
    assert user.service.create_training_client_from_state(path).result().get_info().lora_rank == 2
