"""The cache's schedule, driven as the sampler drives it but with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, blocks_for
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.sampling.schedule import SCRATCH_BLOCK, SCRATCH_STATE, Blocks, Schedule
from pissa_serve.clients.schemas.sampling import SampleRequest


def generation(prompt, samples, tokens):
    """Sample n's tokens are all n, and it stops by itself after 10·n of them."""
    request = SampleRequest(prompt=[0] * prompt, num_samples=samples, max_tokens=tokens)
    return Generation(SampleWork("", None, request, 0), prompt + tokens, 0, lambda _, ids: len(ids) == 10 * ids[0])


def step(schedule, max_rows, state_blocks=0):
    """Gives the number of tokens made."""
    schedule.start()
    made = 0
    for each in list(schedule.generations):
        for sample in each.samples if each.fresh and each.running else ():
            each.take(sample, sample.number, 0.0)
            made += 1
        schedule.release(each)
    for each in schedule.generations:
        schedule.grow(each)
    rooms = [room for g in schedule.generations for room in (g.prompt, *(s.held for s in g.samples)) if room.blocks]
    held, states = [block for room in rooms for block in room.blocks], {room.state for room in rooms}
    assert len(set(held)) == len(held) == schedule.capacity - schedule.free - state_blocks * len(rooms)
    assert len(states) == len(rooms) and schedule.free >= 0
    assert all(SCRATCH_STATE < state <= schedule.capacity // (1 + state_blocks) for state in states)
    assert all(SCRATCH_BLOCK < block <= schedule.capacity for block in held)
    assert sum(len(each.running) for each in schedule.generations) <= max_rows + len(schedule.generations)
    for each in list(schedule.generations):
        for sample in each.running:
            assert len(each.prompt.blocks) == blocks_for(len(each.request.prompt))
            assert len(sample.held.blocks) == blocks_for(len(sample.tokens))
            each.take(sample, sample.number, 0.0)
            made += 1
        schedule.release(each)
    return made


@settings(max_examples=200)
@given(
    requests=st.lists(st.tuples(*(st.integers(1, n) for n in (60, 80, 6, 70))), min_size=1, max_size=6),
    spare_tokens=st.integers(0, 200),
    max_rows=st.integers(1, 20),
    state_blocks=st.sampled_from([0, 1, 3]),
)
def test_every_step_makes_a_token_and_no_block_has_two_holders(requests, spare_tokens, max_rows, state_blocks):
    cache_tokens = max(prompt + tokens for _, prompt, _, tokens in requests) + spare_tokens
    schedule = Schedule(Blocks(state_blocks), blocks_for(cache_tokens) + 1 + 2 * state_blocks, max_rows)
    arrivals, now = [(time, generation(*shape)) for time, *shape in requests], 0
    while now <= 60 or schedule.generations:
        schedule.generations += [each for time, each in arrivals if time == now]
        assert not schedule.generations or step(schedule, max_rows, state_blocks)
        now += 1
    assert schedule.free == schedule.capacity
    for _, each in arrivals:
        lengths = [min(10 * sample.number or each.max_tokens, each.max_tokens) for sample in each.samples]
        assert [len(sample.tokens) for sample in each.outcome().samples] == lengths


def test_a_prompt_is_held_once_and_samples_take_room_as_they_grow():
    schedule = Schedule(Blocks(), 2**16 // BLOCK_TOKENS, 1024)
    schedule.generations.append(many := generation(2000, 256, 30_000))
    step(schedule, 1024)
    assert len(many.running) == 256
    assert schedule.capacity - schedule.free == 2000 // BLOCK_TOKENS + 256


def test_a_newcomer_does_not_wait_for_a_request_that_fills_the_cache():
    schedule = Schedule(Blocks(), 40, 1024)
    schedule.generations.append(large := generation(16, 100, 500))
    while schedule.free:
        step(schedule, 1024)
    schedule.generations.append(small := generation(40, 1, 5))
    for _ in range(4):
        step(schedule, 1024)
    assert large.unfinished and not small.unfinished


def test_a_step_resumes_only_about_a_micro_batch_of_tokens():
    schedule = Schedule(Blocks(), 125 + 300, 2048)
    schedule.generations.append(many := generation(2000, 60, 200))
    resumed = []
    while many.unfinished:
        paused = [sample for sample in many.unfinished if not sample.held.blocks and len(sample.tokens) > 1]
        step(schedule, 2048)
        resumed.append(sum(bool(sample.held.blocks) for sample in paused))
    assert sum(resumed) > 10 and max(resumed) <= 2


def test_a_long_prompt_is_not_passed_by_a_stream_of_short_requests():
    schedule, long = Schedule(Blocks(), 40, 1024), generation(500, 1, 5)
    for now in range(100):
        schedule.generations += [long] if now == 20 else [generation(16, 1, 60)] if now % 5 == 0 else []
        step(schedule, 1024)
    assert not long.unfinished
