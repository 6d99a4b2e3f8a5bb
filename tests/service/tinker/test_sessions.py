"""Sessions' ends, and what one tenant can see of another."""

import tinker
import zstandard

from pissa_serve.service.http.tinker.routes import ROUTERS
from pissa_serve.service.http.tinker.sessions import KEPT, LAPSE
from pissa_serve.service.records.tables import now
from pissa_serve.service.records.tinker_tables import SessionRow
from tests.ray_cluster import eventually
from tests.service.tinker.user import User, pissa_oracle, train_both
from tests.service.tinker.wire import pass_body


def test_a_lapse_or_a_finish_frees_memory_and_loses_nothing(user):
    trainer, oracle, holder = user.pissa_trainer(), pissa_oracle(), user.service.holder
    for task in holder._background_tasks:  # the heartbeat stops, as on a laptop that sleeps
        holder.get_loop().call_soon_threadsafe(task.cancel)
    session, beat = holder.get_session_id(), {"session_id": holder.get_session_id()}
    train_both(trainer, oracle, 0)
    eventually(lambda: user.adapter(trainer).tier == "device")
    user.backdate(SessionRow, SessionRow.id == session, heard=now() - LAPSE)
    eventually(lambda: user.adapter(trainer).tier is None)
    assert user.request("POST", "/session_heartbeat", json=beat).status_code == 200
    train_both(trainer, oracle, 1)
    eventually(lambda: user.adapter(trainer).tier == "device")

    user.service.close("success").result()
    eventually(lambda: user.adapter(trainer).tier is None)
    assert user.request("POST", "/session_heartbeat", json=beat).status_code == 410
    assert user.rest.get_session(session).result().training_run_ids == [trainer.model_id]
    user.backdate(SessionRow, SessionRow.id == session, heard=now() - KEPT)
    eventually(lambda: user.rest.list_sessions().result().sessions == [])
    assert user.adapter(trainer).step == 2


def test_every_route_needs_a_key_and_shows_nothing_of_another_tenant(user, server):
    trainer = user.trainer()
    run, session = trainer.model_id, user.service.holder.get_session_id()
    state, _ = trainer.save_state("a").result().path, trainer.save_weights_external("a").result()
    trainer.save_weights_and_get_sampling_client().result()
    (sampler,) = user.rest.get_session(session).result().sampler_ids
    step = {"model_id": run, "seq_id": 4, "adam_params": {}}
    future = user.request("POST", "/optim_step", json=step).json()["request_id"]
    values = {"session_id": session, "run_id": run, "sampler_id": sampler, "folder": "external_weights", "name": "a"}

    with User(server) as stranger:
        own, turn = stranger.service.holder.get_session_id(), {"model_id": run, "seq_id": 5}
        load = {"model_seq_id": 7, "path": state, "optimizer": False}
        prompt = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"max_tokens": 1}}
        naming_the_owners = {
            "/session_heartbeat": [{"session_id": session}],
            "/create_model": [
                {"session_id": session, "model_seq_id": 7, "base_model": "chat", "lora_config": {"rank": 2}}
            ],
            "/load_weights": [load | {"session_id": session}, load | {"session_id": own}],
            "/forward_backward": [pass_body([], **turn)],
            "/optim_step": [turn | {"adam_params": {}}],
            "/save_weights": [turn | {"path": "b"}],
            "/save_weights_for_sampler": [turn | {"path": "b"}],
            "/save_weights_external": [turn | {"path": "b"}],
            "/create_sampling_session": [
                {"session_id": session, "sampling_session_seq_id": 7, "base_model": "chat"},
                {"session_id": own, "sampling_session_seq_id": 7, "model_path": state},
            ],
            "/asample": [{"sampling_session_id": sampler, "seq_id": 0, **prompt}],
            "/retrieve_future": [{"request_id": future}],
            "/cancel_future": [{"request_id": future}],
            "/get_info": [{"model_id": run}],
            "/weights_info": [{"tinker_path": state}],
            "/copy_weights": [{"source_path": state, "destination_project_id": stranger.native.usage().caller}],
        }
        naming_nobodys = {"/create_session": {"sdk_version": tinker.__version__}}
        routes = [(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods]
        assert naming_the_owners.keys() < {template for _, template in routes}
        for method, template in routes:
            path = template.format(**values)
            for key in ("", "tml-wrong"):
                assert user.request(method, path, key).status_code == 401
            if template in naming_the_owners or path != template:
                for body in naming_the_owners.get(template, [{}]):
                    answer = stranger.request(method, path, **{"content" if type(body) is bytes else "json": body})
                    assert (answer.status_code, "There is no" in answer.text) == (404, True), template
            else:
                answer = stranger.request(method, f"{path}?access_scope=accessible", json=naming_nobodys.get(path, {}))
                assert (answer.status_code, session in answer.text) == (200, False), template

    assert user.adapter(trainer).next_seq == 5
    assert len(user.rest.list_checkpoints(run).result().checkpoints) == 2
    for scope in ("owned", "accessible"):
        listed = user.request("GET", f"/training_runs?access_scope={scope}", server.key).text
        assert (run in listed) == (scope == "accessible")


def test_a_compressed_body_has_the_same_limit(user):
    for states_its_size, status in ((True, 413), (False, 422)):
        body = zstandard.ZstdCompressor(write_content_size=states_its_size).compress(bytes(16 * 2**20 + 1))
        answer = user.request("POST", "/forward_backward", headers={"Content-Encoding": "zstd"}, content=body)
        assert (answer.status_code, "16,777,216 bytes" in answer.text) == (status, True)
