"""The model of a lane's cache: its hashes, each engine's rules, what it learns, and the causes of its misses."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.model import cache, prefixes
from gateway.core.model.capacity import Capacity
from gateway.core.model.tokens import measure
from gateway.domain import Feature, MissCause
from tests.core.world import World, flat, lane, text

LLAMA = {"caches": True, "keeps_prompts": True, "skips_cache": True, "slices": True, "may_continue": True}
OLLAMA = {"caches": True}
VLLM = {"caches": True, "keeps_prompts": True, "shares_cache": True}


def document(name, tokens=4000):
    return " ".join(random.Random(name).choices(["river", "stone", "cloud", "field", "house"], k=int(tokens * 0.7)))


def fleet(traits=LLAMA, lanes="a", slots=4, speeds=None, **fields):
    return World(*(lane(name, speeds or flat(100), 1000, slots, **traits, **fields) for name in lanes))


def serve(world, prompt, cached=None, route="all", **fields):
    world.finish(request := world.ask(route, prompt, **fields), cached)
    return request


def cached_share(request):
    return request.lease.state.prefill.cached / request.lease.prompt_tokens


@given(st.binary(max_size=600), st.binary(max_size=300), st.binary(max_size=300))
def test_a_fork_is_found_within_a_block_and_never_beyond(start, one, other):
    chains = [prefixes.chain([start + rest], b"secret")[0] for rest in (one, other)]
    shared = len(start) + next(
        (at for at, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1), min(len(one), len(other))
    )
    assert shared - prefixes.BLOCK <= prefixes.length(prefixes.common(*chains)) <= shared


def test_hashes_are_keyed_so_that_a_guess_cannot_be_checked():
    mine, theirs = (measure([document(1)], 1, 0, secret) for secret in (b"one", b"another"))
    assert mine.blocks and not prefixes.common(mine.blocks, theirs.blocks)
    assert mine.endings[0].name != theirs.endings[0].name


@pytest.mark.parametrize("pieces", [[b"x" * 3_000_000], [b"x"] * 50_000], ids=["one long", "many short"])
def test_a_prompts_hashes_are_bounded(pieces):
    assert len(prefixes.chain(pieces, b"")[0]) == prefixes.MOST_BLOCKS * prefixes.SIZE


@pytest.mark.parametrize(("traits", "kept"), [(OLLAMA, 0), (LLAMA, 1), (VLLM, 1)])
def test_a_prompt_outlives_its_slot_only_where_the_engine_keeps_it(traits, kept):
    world = fleet(traits, slots=1)
    serve(world, text(document(1), "Why?"))
    serve(world, text(document(2)))
    assert cached_share(world.ask(prompt=text(document(1), "Who?"))) == pytest.approx(kept, abs=0.01)


@pytest.mark.parametrize(("traits", "lent"), [(LLAMA, 0), (VLLM, 1)])
def test_a_running_request_lends_its_prompt_only_where_blocks_are_shared(traits, lent):
    world = fleet(traits)
    serve(world, text(document(1), "Why?"))
    world.write(world.ask(prompt=text(document(1), "Who?"), max_tokens=10**5), 2000)
    second = world.ask(prompt=text(document(1), "When?"), start_within=5)
    assert cached_share(second) == pytest.approx(lent, abs=0.01)


def test_a_store_gives_up_no_long_prompt_for_a_short_beginning():
    world = fleet()
    serve(world, text(document("rules", 400), document(1)))
    assert cached_share(serve(world, text(document("rules", 400), document(2)))) == 0
    assert cached_share(serve(world, text(document("rules", 400), document(1), "And?"))) > 0.99


def test_a_full_pool_forgets_its_oldest_prompt():
    world = fleet(VLLM, context_pool=6000)
    for name in (1, 2):
        serve(world, text(document(name)))
    assert [round(cached_share(serve(world, text(document(name))))) for name in (2, 1)] == [1, 0]


@pytest.mark.parametrize(("true", "forgets"), [(80_000, 0), (80_000, 0.05), (10**9, 0), (0, 0)])
def test_a_capacity_is_learned_from_hits_and_misses(true, forgets):
    capacity, dice = Capacity(), random.Random(1)
    for _ in range(300):
        depth = dice.randrange(1000, 200_000)
        capacity.note(depth, hit=depth <= true and dice.random() >= forgets)
    assert capacity.tokens == (None if true > 200_000 else pytest.approx(true, rel=0.15, abs=1500))


def test_a_lane_learns_its_capacity_and_then_expects_no_more_than_fits():
    world = fleet()
    for turn in range(3):
        for name in range(6):
            last = serve(world, text(document(name), *["Go on."] * turn), cached=0)
    assert world.lanes["a"].cache.capacity < 5 * last.lease.prompt_tokens
    assert cached_share(last) == 0


def test_what_is_remembered_is_bounded_and_no_group_can_push_out_anothers():
    world = fleet()
    serve(world, text(document(1)), cache_group="buyer")
    for number in range(2 * cache.MOST_PROMPTS):
        serve(world, text(f"Flood {number}."), cache_group="seller")
    assert len(world.lanes["a"].cache._sorted) == cache.MOST_PROMPTS
    assert cached_share(serve(world, text(document(1), "And?"), cache_group="buyer")) > 0.99


def test_the_cache_is_used_only_where_the_best_match_is_surely_the_groups_own():
    world, start = fleet(), document(1)
    asks = [
        ("buyer", " The offer is nine."),
        ("buyer", " Why?"),
        ("seller", " The offer is one."),
        ("seller", " The o"),
    ]
    requests = [serve(world, text(start + rest), cache_group=group) for group, rest in asks]
    assert [each.grant.reuse.skips_cache for each in requests] == [True, False, True, True]


@pytest.mark.parametrize("cause", [MissCause.CHANGED, MissCause.EVICTED, MissCause.BUSY])
def test_a_miss_has_its_cause(cause):
    world, rules = fleet(OLLAMA, slots=2), document("rules", 300)
    first = world.write(world.ask("a", text("Hello.", rules + "09:00", document(1)), max_tokens=10**5), 9000)
    if cause is not MissCause.BUSY:
        world.finish(first)
    for name in (2, 3) if cause is MissCause.EVICTED else ():
        serve(world, text(document(name)))
    clock = "09:01" if cause is MissCause.CHANGED else "09:00"
    again = world.ask("a", text("Hello.", rules + clock, document(1), "And?"))
    miss = again.grant.reuse.miss(again.grant.reuse.expected)
    assert (miss.cause, miss.message) == (cause, 1 if cause is MissCause.CHANGED else None)
    assert 0.9 * again.lease.prompt_tokens < miss.tokens <= again.lease.prompt_tokens


def test_a_prompt_that_another_lane_has_is_a_miss_by_moving():
    world = fleet(lanes="ab", slots=1)
    serve(world, text(document(1)), route="a")
    world.write(world.ask("a"), 9000)
    moved = world.ask(prompt=text(document(1), "And?"))
    assert (moved.lane, moved.grant.reuse.miss(0).cause) == ("b", MissCause.MOVED)


def test_a_new_prompt_and_a_hit_are_no_misses():
    world = fleet()
    new, hit = serve(world, text(document(1))), serve(world, text(document(1), "And?"))
    assert (new.grant.reuse.miss(0), hit.grant.reuse.miss(new.lease.prompt_tokens)) == (None, None)


def test_a_message_that_is_added_again_changes_nothing():
    world = fleet()
    first = serve(world, text(document(1), document(2)))
    again = serve(world, text(document(1), document(2), document(2)))
    assert again.grant.reuse.miss(first.lease.prompt_tokens) is None


def test_a_prompt_with_an_image_teaches_nothing_and_misses_nothing():
    world = fleet()
    requests = [serve(world, text(document(1)), cached=20, needs=frozenset({Feature.IMAGES})) for _ in range(4)]
    assert (world.lanes["a"].cache.capacity, requests[-1].grant.reuse.miss(20)) == (None, None)


def test_a_slice_that_was_all_cached_corrects_a_capacity_that_is_too_low():
    world = fleet()
    for turn in range(3):
        serve(world, text(document(1), *["Go on."] * turn), cached=0)
    assert world.lanes["a"].cache.capacity < 4000
    for turn in range(3, 8):
        request = world.ask(prompt=text(document(1), *["Go on."] * turn))
        world.scheduler.sliced(request.grant, 1024, request.lease.prompt_tokens, 1, 0.01, world.now)
        world.finish(request)
    assert world.ask(prompt=text(document(1), *["Go on."] * 8)).grant.reuse.at_most > 4000


def test_a_client_that_leaves_before_its_first_token_leaves_what_was_cached():
    world = fleet()
    serve(world, text(document(1)))
    world.cancel(world.ask(prompt=text(document(1), "And?")))
    assert cached_share(world.ask(prompt=text(document(1), "Or?"))) > 0.98


def test_and_no_other_group_may_find_what_it_had_sent():
    world = fleet()
    world.cancel(world.ask(prompt=text(document(1)), cache_group="buyer"))
    serve(world, text(document(1)[:300]), cache_group="seller")
    assert serve(world, text(document(1)), cache_group="seller").grant.reuse.skips_cache


def test_counts_are_withheld_wherever_another_group_has_been_however_it_split_its_text():
    world = fleet()
    alone = serve(world, text(document(1)), cache_group="buyer")
    assert [each.grant.reuse.among_others for each in (alone, serve(world, text("Hi"), cache_group="seller"))] == [0, 1]


def test_short_prompts_push_no_long_one_out_of_memory():
    world = fleet()
    serve(world, text(document(1)))
    for number in range(2 * cache.MOST_PROMPTS):
        serve(world, text(f"Short {number}."))
    assert cached_share(world.ask(prompt=text(document(1), "And?"))) > 0.98


def test_no_miss_is_larger_than_what_the_engine_read():
    world = fleet()
    serve(world, text("09:00", document(1)))
    again = serve(world, text("09:01", document(1)))
    assert again.grant.reuse.miss(again.lease.prompt_tokens - 10) is None
