from datetime import timedelta

from pissa_serve.actors.distributed.timeout import collective_timeout
from pissa_serve.clients.schemas.layout import Layout
from tests.ranks import run_ranks


def timeouts(layout):
    from pissa_serve.actors.models.megatron.process_groups import join

    groups = join(layout)
    subgroups = (groups.tp, groups.pp, groups.dp, groups.etp, groups.ep, groups.expert_dp)
    return collective_timeout(), {collective_timeout(group) for group in subgroups}


def test_megatrons_groups_wait_as_long_as_the_world():
    [(world, subgroups)] = run_ranks(1, timeouts, Layout())
    assert world != timedelta(minutes=30)  # Megatron's default
    assert subgroups == {world}
