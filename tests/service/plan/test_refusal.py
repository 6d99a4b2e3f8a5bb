"""`serve`, `doctor` and the pools' route refuse what cannot fit."""

from unittest import mock

import pytest

from pissa_serve.clients.errors import LayoutError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.memory.hardware import Hardware, gpu_sizes, host_memory
from pissa_serve.service.base.memory.refusal import check_memory
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.commands.doctor.resources import resources
from pissa_serve.service.hosting.ports import free_port
from tests.pissa_server import pissa
from tests.service.plan.configs import LLAMA_8B, QWEN_30B, hollow_model

GIB = 2**30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hollow_model(tmp_path_factory.mktemp("llama"), LLAMA_8B)


def test_doctor_refuses_a_57_gib_model_on_23_and_counts_pools_together(tmp_path, llama):
    pools = {"qwen": hollow_model(tmp_path / "qwen", QWEN_30B), "first": llama, "second": llama}
    (config := tmp_path / "server.toml").write_text(
        "".join(f"[[pools]]\nname = '{name}'\nmodel = '{model}'\n" for name, model in pools.items())
    )
    with mock.patch("pissa_serve.service.commands.doctor.resources.this_machine", return_value=Hardware(0, 23 * GIB)):
        qwen, first, second = list(resources(config, tmp_path))[-3:]
    assert (qwen.verdict, first.verdict, second.verdict) == ("problem", "ok", "problem")
    assert "weights take 56.9 GiB" in qwen.text and "pissa plan" in qwen.text and "other pools take" in second.text


def test_on_gpus_the_layout_and_the_budgets_decide(llama):
    def check(gib, **settings):
        check_memory(plan_pool(PoolRequest(model=str(llama), **settings)), Hardware(2, gib * GIB))

    check(24), check(16, tp=2), check(16, pp=2)
    for gib, settings in ((16, {}), (16, {"ranks": 2}), (24, {"dtype": "float32"}), (24, {"cache_tokens": 2**17})):
        with pytest.raises(LayoutError, match="does not fit"):
            check(gib, **settings)


def test_serve_and_the_route_refuse_a_model_that_no_machine_holds(server, tmp_path):
    model = hollow_model(tmp_path / "model", LLAMA_8B | {"intermediate_size": 2**22})
    done = pissa("serve", "--model", model, "--data-dir", tmp_path / "data", "--port", free_port())
    assert done.returncode == 1 and "does not fit" in done.stderr and "Starting" not in done.stdout
    with pytest.raises(LayoutError, match="does not fit"):
        server.admin.start_pool(model)
    assert str(model) not in [pool.name for pool in server.admin.list_pools()]


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "pod/server").mkdir(parents=True)
    for name, text in {
        "cgroup": "0::/pod/server",
        "pod/memory.max": "1000\n",
        "pod/server/memory.max": "max\n",
    }.items():
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path, tmp_path / "cgroup") == 1000


@pytest.mark.parametrize(("visible", "mib"), [(None, [81559, 4096]), ("0", [81559]), ("GPU-b2, 2", [4096])])
def test_only_visible_cards_count(visible, mib):
    report = "0, GPU-a1-1, 81559\n1, GPU-b2-2, 4096\n2, GPU-c3-3, [N/A]\n"
    assert gpu_sizes(report, visible) == [size * 2**20 for size in mib]
