"""What docs/ promises about time: floors, start targets, priorities and shares. Each check yields its breaches.

They hold in every seed, outside the windows of mishaps. Their tolerances are their own, and not the scheduler's.
"""

from math import inf

from tests.simulation.oracle import FLOOR_TOKENS, HEADROOM
from tests.simulation.scenario import JITTER, PREFILL_CHUNK

REACTION = 0.05  # seconds from a decision to the engine, beyond the time in transit
LONGEST_IDLE = 1  # seconds for which a request may wait beside its only lane
SAFETY, SPARE_SECONDS = 1.5, 0.3  # a target must be met if the true time to a first token, with these added, fits it
PROMISED_SHARE = 0.1
LONGEST_WAIT_FOR_TURN = 15  # seconds, before the longest answer that must end to free a slot
LONGEST_UNDEFENDED = 3  # seconds


def floors_hold(history, oracle):
    """admission.md: an answer of 16 tokens keeps its floor, if a lane of its route can. Tolerance: the jitter, 2%."""
    for exchange, floor, times in _answers_with_floors(history, oracle):
        stays = [stay for stay in history.stays_of(exchange) if stay.token_times]
        gpus = {stay.lane.server.gpu for stay in stays}
        near = [lane for lane in oracle.lanes.values() if lane.server.gpu in gpus]
        speed = (exchange.request.tokens - 1) / (times[-1] - times[0])
        if speed >= floor * (1 - JITTER) or oracle.is_troubled(near, exchange.began, times[-1], admin=len(stays) > 1):
            continue
        reachable = all(stay.lane.decode >= HEADROOM * floor for stay in stays) or oracle.able_lanes(exchange, times[0])
        beside = (stay for stay in history.stays if stay.lane in near and stay.number != exchange.request.number)
        guessed = any(_was_a_guess(oracle, stay) for stay in beside if _prefills_in(stay, times[0], times[-1]))
        if reachable and not guessed:
            yield f"request {exchange.request.number} got {speed:.1f} tok/s, under its floor of {floor}"


def floors_are_defended_on_a_slowed_lane(history, oracle):
    """pausing.md: streams with no floor are paused for one that falls behind. Tolerance: 3 s."""
    slowed = [each for each in history.troubles if each.mishap.kind == "slow"]
    for exchange, floor, times in _answers_with_floors(history, oracle):
        lane = history.stays_of(exchange)[-1].lane
        behind = (at for count, at in enumerate(times) if count >= FLOOR_TOKENS and count < floor * (at - times[0]))
        since = next(behind, inf)
        until = since + LONGEST_UNDEFENDED
        for trouble in slowed:
            if not (
                oracle.lanes[trouble.mishap.lane].server == lane.server
                and trouble.began < since < until < min(trouble.ended, times[-1])
                and lane.decode / trouble.mishap.slowdown >= SAFETY * floor
                and sum(at <= until for at in times) < floor * (until - times[0])
            ):
                continue
            for stay in history.stays:
                throughout = stay.lane == lane and stay.began < since and until < stay.ended
                if throughout and oracle.is_pausable(stay, until):
                    yield f"{stay} ran on, with request {exchange.request.number} behind its floor {history.at(since)}"


def start_targets_are_met_where_they_can_be(history, oracle):
    """pausing.md: a request starts within its target if a lane is idle, has room, or has only work to pause for it.

    Tolerance: the lane must be able to do it in two thirds of the time, less 0.3 s, with no equal wanting that lane.
    """
    for exchange in history.exchanges:
        request = exchange.request
        if not request.start_within or request.api == "embeddings" or exchange.outcome == "floor_unreachable":
            continue
        due, stays = exchange.began + request.start_within, history.stays_of(exchange)
        first = min((at for stay in stays for at in stay.token_times[:1]), default=inf)
        if first <= due or (exchange.left and exchange.ended <= due):
            continue
        tried = [stay for stay in history.stays if history.may_serve(stay, exchange) and stay.began < due]
        if not all(stay.job and _is_known(oracle, stay.lane, exchange) for stay in tried):
            continue  # the gateway had to guess how long that would take
        for lane in oracle.able_lanes(exchange, due):
            seconds = _seconds_to_first_token(history, oracle, exchange, lane, due)
            if SAFETY * seconds + SPARE_SECONDS <= request.start_within:
                got = f"began after {first - exchange.began:.2f} s" if first < inf else f"got {exchange.outcome}"
                could = f"{lane.name} could have begun it in {seconds:.2f} s {history.at(exchange.began)}"
                yield f"request {request.number} {got}, with a target of {request.start_within} s, and {could}"
                break


def nobody_waits_beside_an_idle_lane(history, oracle):
    """admission.md: a request waits for a better lane for half of its `max_wait` at most. Tolerance: 1 s."""

    def is_idle(exchange, lane, spell):
        return oracle.hardware_of(lane).isdisjoint(stay.lane for stay in spell.running)

    for exchange, lane, since, until in _waits_beside(history, oracle, is_idle):
        has_choice = lane.server.room or len(oracle.lanes_of(exchange, until)) > 1
        if until - since > LONGEST_IDLE + (oracle.max_wait(exchange) / 2 if has_choice else 0):
            waited = f"request {exchange.request.number} waited {until - since:.1f} s {history.at(since)}"
            yield f"{waited}, while {lane.name} was idle"


def nobody_waits_for_less_important_work(history, oracle):
    """pausing.md: work of lower priority is paused for a request that can then start.

    Tolerance: half of its `max_wait`, in which it may wait for a better lane, an engine's step, and 1 s.
    """

    def gives_way(exchange, lane, spell):
        stays = [stay for stay in spell.running if stay.lane in oracle.hardware_of(lane)]
        pausable = stays and all(_gives_way_to(oracle, stay, exchange, spell.ended) for stay in stays)
        return pausable and not _has_rival(oracle, exchange, lane, spell)

    for exchange, lane, since, until in _waits_beside(history, oracle, gives_way):
        if until - since > LONGEST_IDLE + oracle.max_wait(exchange) / 2 + oracle.seconds_to_yield([lane]):
            waited = f"request {exchange.request.number} waited {until - since:.1f} s {history.at(since)}"
            yield f"{waited}, while {lane.name} had only work to pause for it"


def nobody_overtakes_a_higher_priority(history, oracle):
    """admission.md: the queue serves by priority. So no lane takes a request while a higher one that asks less waits.

    Tolerance: a turn for a priority that has been crowded out, and a waiter that then takes another lane in good time.
    """
    slack = REACTION + history.in_transit
    for stay in history.stays:
        other = oracle.exchange_of(stay)
        if not (other and stay.job and stay is history.stays_of(other)[0]) or other.request.topic is not None:
            continue
        spells = [
            each for each in history.spells if stay.began - slack < each.ended and each.began < stay.began + slack
        ]
        for waiter in spells[0].waiting if spells[0].began <= stay.began - slack else ():
            first, second = waiter.request, other.request
            if not (
                first.rank > second.rank
                and first.topic is None
                and first.prompt_words <= second.prompt_words
                and (first.api == "embeddings") == (second.api == "embeddings")
                and oracle.floors_of(waiter) in ([0], oracle.floors_of(other))
                and all(waiter in each.waiting and not oracle.may_be_at_key_limit(waiter, each) for each in spells)
                and not any(each.began < stay.began for each in history.stays_of(waiter))
                and stay.lane in oracle.able_lanes(waiter, stay.began)
                and not _has_lane_under_test(history, waiter, stay.began)
            ):
                continue
            choosing = stay.lane.server.room or len(oracle.lanes_of(waiter, stay.began)) > 1
            in_good_time = choosing and stay.began - waiter.began <= oracle.max_wait(waiter) / 2
            came_back = any(each.lane == stay.lane for each in history.stays_of(waiter)[:1])
            if (came_back or not in_good_time) and not oracle.may_go_first(other, stay.began, stay.began):
                yield f"request {second.number} overtook {first.number} on {stay.lane.name} {history.at(stay.began)}"


def low_priority_gets_a_tenth_of_the_time(history, oracle):
    """pausing.md: a priority that others crowd out gets a tenth of the contended lanes' time.

    Tolerance: it may be behind by what it earns in 15 s and the longest stay of other work, and one lane counts.
    What it got beyond its share while others waited counts too.
    """
    low = {each.request.number for each in history.exchanges if each.request.rank == 0}
    longest = max((stay.ended - stay.began for stay in history.stays if stay.number not in low), default=0)
    owed = 0
    for spell in history.spells:
        seconds = spell.ended - spell.began
        if any(stay.number in low or stay.topic is not None or not stay.job for stay in spell.running):
            contended = any(each.request.number not in low for each in spell.waiting)
            owed = max(owed - (1 - PROMISED_SHARE) * seconds, -inf if contended else min(owed, 0))
        elif any(
            each.request.number in low
            and not any(oracle.floors_of(each))
            and not oracle.may_be_at_key_limit(each, spell)
            and oracle.able_lanes(each, spell.ended)
            for each in spell.waiting
        ):
            owed += PROMISED_SHARE * seconds
        else:
            owed = 0
        if owed > PROMISED_SHARE * (LONGEST_WAIT_FOR_TURN + longest):
            yield f"low priority was {owed:.1f} s short of its share {history.at(spell.ended)}"
            return


PROMISES = (
    floors_hold,
    floors_are_defended_on_a_slowed_lane,
    start_targets_are_met_where_they_can_be,
    nobody_waits_beside_an_idle_lane,
    nobody_waits_for_less_important_work,
    nobody_overtakes_a_higher_priority,
    low_priority_gets_a_tenth_of_the_time,
)


def _answers_with_floors(history, oracle):
    for exchange in history.exchanges:
        floor = min(oracle.floors_of(exchange))
        if floor and exchange.request.tokens >= FLOOR_TOKENS and exchange.outcome == "whole":
            yield exchange, floor, history.token_times(exchange)


def _has_lane_under_test(history, exchange, at):
    """pausing.md: llama.cpp may be sent two short prompts first. The request for which that is done has its lane."""
    for own in history.stays_of(exchange)[:1]:
        tests = [
            stay
            for stay in history.stays
            if stay.lane == own.lane and stay.is_probe and stay.job and not (stay.token_times or stay.abandoned)
            if exchange.began < stay.began < own.began
        ][-2:]
        if own.lane.server.dialect == "llama.cpp" and len(tests) == 2:
            return tests[0].began <= at and own.began - tests[1].ended <= history.in_transit
    return False


def _prefills_in(stay, since, until):
    return stay.job and stay.began < until and since < (stay.token_times or [stay.ended])[0]


def _was_a_guess(oracle, stay):
    """admission.md names a lane's first long prompt among what can break a floor."""
    exchange = oracle.exchange_of(stay)
    if exchange is None:
        return not (stay.is_probe or stay.lane.declared)
    return not oracle.has_been_timed(stay.lane, exchange, stay.job.prompt_tokens - stay.job.cached, stay.began)


def _is_known(oracle, lane, exchange):
    timed = oracle.has_been_timed(lane, exchange, exchange.request.prompt_tokens, exchange.began)
    return timed and not oracle.is_troubled(oracle.hardware_of(lane), exchange.began, exchange.began)


def _gives_way_to(oracle, stay, exchange, at):
    return oracle.is_pausable(stay, at) and oracle.exchange_of(stay).request.rank < exchange.request.rank


def _has_rival(oracle, exchange, lane, spell):
    """Whether another waiter may rightly have gone first on that hardware."""
    return any(
        other is not exchange
        and not oracle.hardware_of(lane).isdisjoint(oracle.lanes_of(other, spell.began))
        and (
            other.request.rank >= exchange.request.rank
            or oracle.may_go_first(other, spell.began, spell.ended)
            or (any(oracle.floors_of(other)) and min(oracle.history.token_times(other), default=inf) < spell.began)
        )
        for other in spell.perhaps_waiting
    )


def _seconds_to_first_token(history, oracle, exchange, lane, due):
    """Had it been sent to the lane on arrival, with nothing cached. Infinite unless that was surely allowed."""
    request, hardware = exchange.request, oracle.hardware_of(lane)
    spells = [spell for spell in history.spells if exchange.began - REACTION < spell.ended and spell.began < due]
    if not (oracle.is_loaded(lane, exchange.began) and _is_known(oracle, lane, exchange)):
        return inf
    contested = sum(each.ended - each.began for each in spells if _has_rival(oracle, exchange, lane, each))
    if contested > REACTION or any(oracle.may_be_at_key_limit(exchange, each) for each in spells):
        return inf
    stays = {stay for spell in spells for stay in spell.running if stay.lane in hardware}
    others = {stay for stay in stays if stay.number != request.number}
    kept = [stay for stay in others if not _gives_way_to(oracle, stay, exchange, due)]
    if kept and (any(oracle.floors_of(exchange)) or len(kept) >= lane.most_streams):
        return inf
    for stay in kept:  # it can join streams that have no floor
        owner = oracle.exchange_of(stay)
        decoding = stay.token_times and stay.token_times[0] < exchange.began
        if not (stay.lane == lane and decoding and owner and not any(oracle.floors_of(owner))):
            return inf
    yielding = oracle.seconds_to_yield({stay.lane for stay in others})
    steps = 1 + request.prompt_tokens // PREFILL_CHUNK * bool(kept)  # each chunk shares its step with the streams
    return yielding + request.prompt_tokens / lane.prefill + steps * lane.step_seconds(len(kept) + 1)


def _waits_beside(history, oracle, is_free):
    """Each unbroken time in which a request waited while a lane that it could use was free in the given sense."""
    since = {}
    for spell in history.spells:
        free = {
            (exchange.request.number, lane): exchange
            for exchange in spell.waiting
            if not oracle.may_be_at_key_limit(exchange, spell)
            for lane in oracle.able_lanes(exchange, spell.ended)
            if is_free(exchange, lane, spell)
        }
        for number, lane in [pair for pair in since if pair not in free]:
            yield history.exchanges_by_number[number], lane, since.pop((number, lane)), spell.began
        since = {pair: since.get(pair, spell.began) for pair in free}
    for (number, lane), began in since.items():
        yield history.exchanges_by_number[number], lane, began, history.spells[-1].ended
