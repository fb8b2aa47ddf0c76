"""What must hold in every history. Each check yields a sentence for each breach."""

from collections import Counter, defaultdict, deque
from itertools import pairwise, permutations
from math import inf

from gateway.core.policy.shares import LEAST_SHARE, TURN
from gateway.simulator import words
from tests.simulation.scenario import JITTER, PRIORITIES, RENAMED, SPARSE_BATCH

FLOOR_TOKENS = 16  # a shorter reply has no floor
IN_TRANSIT = 0.002  # seconds for which one side may not yet know what the other has done
LONGEST_IDLE = 0.8  # seconds; more than the 0.5 for which a lane that answers 429 is passed over
PATIENCE_OF_PROBES = 25  # seconds; they come every 5 to 20
# What a lane may have against a waiter even when idle.
EXCUSES = {"failed", "unsupported", "too_slow", "held"}
BETTER_LANE = {"cache", "residency", "not_chosen"}  # it is waited for, but for half of `max_wait` at most
CALM_ERRORS = {"queue_timeout", "floor_unreachable", "invalid_request"}
ERRORS = CALM_ERRORS | {"lane_failed", "lane_timeout", "no_lane_available"}


def breaches(history):
    return [f"{check.__name__}: {breach}" for check in CHECKS for breach in check(history)]


# The clients' side


def every_request_ends_whole_or_with_an_explicit_error(history):
    errors = ERRORS if history.scenario.mishaps else CALM_ERRORS
    for exchange in history.exchanges:
        request, reply = exchange.request, exchange.reply
        answer = "" if request.api == "embeddings" else words(request.tokens)
        if exchange.ended is None:
            yield f"request {request.number} never ended"
        elif not answer.startswith(exchange.text):
            yield f"request {request.number} got the wrong words: {exchange.text!r}"
        elif exchange.left:
            continue
        elif reply.cut:
            yield f"request {request.number} was cut off: {reply}"
        elif exchange.claims_success:
            if exchange.error_code or exchange.text != answer:
                yield f"request {request.number} claims a success that it is not: {reply}"
        elif exchange.error_code not in errors:
            yield f"request {request.number} has no fitting error: {reply}"


def no_paused_request_fails_for_waiting(history):
    for exchange in history.exchanges:
        if _pauses(history, exchange) and exchange.ended and not exchange.left:
            excused = history.scenario.mishaps and exchange.outcome not in ("queue_timeout", "queue_full")
            if exchange.outcome != "whole" and not excused:
                yield f"request {exchange.request.number} was paused, and ended with {exchange.outcome}"


def no_answer_is_paused_against_its_wish(history):
    for exchange in history.exchanges:
        if exchange.request.pause == "never" and any(each["tokens"] for each in _pauses(history, exchange)):
            yield f"request {exchange.request.number} was paused in mid-answer"


# The engines' side


def no_engine_gets_more_than_its_lane_allows(history):
    lanes = {lane.name: lane for lane in history.scenario.lanes}
    for stay, others in _arrivals(history):
        lane = lanes[stay.lane]
        batch = 1 + sum(other.lane == stay.lane for other in others)
        if batch > (min(lane.slots, SPARSE_BATCH) if lane.sparse else lane.slots):
            yield f"{stay.lane} held {batch} requests {_at(history, stay.began)}"


def exclusive_lanes_take_turns(history):
    exclusive = {lane.name for lane in history.scenario.lanes if lane.exclusive}
    for stay, others in _arrivals(history):
        running = {stay.lane, *(other.lane for other in others)} & exclusive
        if stay.lane in exclusive and len(running) > 1:
            yield f"{sorted(running)} ran together {_at(history, stay.began)}"


def keys_keep_to_their_limits(history):
    key_of = {request.number: request.key for request in history.scenario.requests}
    for stay, others in _arrivals(history):
        key = key_of.get(stay.number)
        limit = history.scenario.keys.get(key, {}).get("max_streams")
        if limit and sum(key_of.get(other.number) == key for other in others) >= limit:
            yield f"the key {key} went over {limit} streams {_at(history, stay.began)}"


def requests_run_only_where_they_may(history):
    exchanges = {each.request.number: each for each in history.exchanges}
    for stay in history.stays:
        if stay.number is None:
            continue
        exchange = exchanges[stay.number]
        where = f"request {stay.number} entered {stay.lane} {_at(history, stay.began)}"
        routes = [layout.routes[exchange.request.route] for layout in _layouts(history, exchange.began, stay.began)]
        if not any(stay.lane in route["lanes"] + route["fallback"] for route in routes):
            yield f"{where}, which is not on its route"
        for lane, since, until in history.drains:
            drained = lane == stay.lane and since + IN_TRANSIT < stay.began < until
            if drained and not _goes_on(history, exchange, stay, since):
                yield f"{where}, which was drained"
        if exchange.ended and stay.ended > exchange.ended + IN_TRANSIT:
            yield f"{where}, and stayed after its client had gone"


def _times_of_answer(history, request):
    """A request that is paused as its first token is on the way starts afresh, and its client never gets that token."""
    stays = [stay.job.token_times for stay in history.stays_by_number[request.number]]
    while sum(map(len, stays[1:])) >= request.tokens:
        del stays[0]
    return sorted(at for times in stays for at in times)


def floors_hold_while_nothing_goes_wrong(history):
    scenario = history.scenario
    for exchange in history.exchanges:
        request = exchange.request
        if (
            scenario.mishaps
            or not exchange.ended
            or exchange.outcome != "whole"
            or "x-pacelane-below-floor" in exchange.reply.headers
        ):
            continue
        times = _times_of_answer(history, request)
        usual = scenario.keys[request.key].get("floor", scenario.layout.routes[request.route]["floor"])
        floor = usual if request.floor is None else request.floor
        if len(times) < FLOOR_TOKENS:
            continue
        speed = (len(times) - 1) / (times[-1] - times[0])
        if speed < floor * (1 - JITTER):  # an idle lane is judged without a margin
            yield f"request {request.number} got {speed:.1f} tok/s, under its floor of {floor}"


def nobody_overtakes_a_like_request_of_higher_priority(history):
    """Like requests differ in nothing else that a rule looks at, so a lane that takes one could take the other."""
    if history.scenario.mishaps:
        return
    entered = {stay.number: stay.began for stay in reversed(history.stays)}
    kinds = defaultdict(list)
    for each in history.exchanges:
        if each.request.priority and each.request.key == "people":
            kinds[each.request.route, each.request.api, each.request.floor, each.request.prompt_words].append(each)
    for waiter, other in (pair for alike in kinds.values() for pair in permutations(alike, 2)):
        first, second = waiter.request, other.request
        outranks = PRIORITIES.index(first.priority) < PRIORITIES.index(second.priority)
        if outranks and second.number in entered:
            waited_until = entered.get(first.number, waiter.ended or inf)
            at = entered[second.number]
            overtook = waiter.began + IN_TRANSIT < at < waited_until - IN_TRANSIT
            if overtook and not (_may_have_turn(history, second, at) or _is_out_of_time(history, other, at)):
                yield f"request {second.number} overtook {first.number} {_at(history, at)}"


# The gateway's own account


def no_lease_is_lost(history):
    """Leases and waiters are those of clients that are still there, and all that an engine runs has a lease."""
    moments = [at for at, _ in history.looks]
    around = zip(history.looks, _near(history.exchanges, moments), _near(history.stays, moments), strict=True)
    for (at, status), exchanges, stays in around:
        clients = sum(each.began <= at <= (each.ended or at) + IN_TRANSIT for each in exchanges)
        known = status["queue"] + [stream for lane in status["lanes"] for stream in lane["streams"]]
        if (count := sum(each["route"] != "(probe)" for each in known)) > clients:
            yield f"{count} leases and waiters for {clients} clients {_at(history, at)}"
        running = Counter(stay.lane for stay in stays if stay.began + IN_TRANSIT < at < stay.ended - IN_TRANSIT)
        for lane in status["lanes"]:
            running[history.lanes_by_url[lane["url"]]] -= len(lane["streams"])
        for name in +running:
            yield f"{name} ran a request that had no lease {_at(history, at)}"


def no_lane_idles_beside_a_waiter_that_it_could_serve(history):
    since, coming, used_until = {}, deque(history.stays), defaultdict(float)
    for at, status in history.looks:
        while coming and coming[0].began < at:
            stay = coming.popleft()
            used_until[stay.lane] = max(used_until[stay.lane], stay.ended)
        since = {pair: since.get(pair, at) for pair in _idle_beside_waiters(history, status)}
        for (waiter, lane, patience), began in since.items():
            if used_until[lane] > began:
                since[waiter, lane, patience] = at
            elif at - began > patience:
                shown = next(each for each in status["queue"] if each["id"] == waiter)
                yield f"{lane} was idle for {at - began:.1f} s {_at(history, at)}, beside {shown}"
                return


def _idle_beside_waiters(history, status):
    lanes = {lane.name: lane for lane in history.scenario.lanes}
    busy = [lanes[history.lanes_by_url[each["url"]]] for each in status["lanes"] if each["streams"]]
    streams = Counter(stream["key"] for each in status["lanes"] for stream in each["streams"])
    members = {route["name"]: route["lanes"] for route in status["routes"]}
    for shown in status["lanes"]:
        lane = lanes[history.lanes_by_url[shown["url"]]]
        hindered = any(other.gpu == lane.gpu or (other.exclusive and lane.exclusive) for other in busy)
        if hindered or shown["state"] != "up":
            continue
        for waiter in status["queue"]:
            limit = history.scenario.keys.get(waiter["key"], {}).get("max_streams")
            if shown["name"] not in members.get(waiter["route"], ()) or (limit and streams[waiter["key"]] >= limit):
                continue
            codes = {reason["code"] for reason in waiter["reasons"] if reason["lane"] == shown["name"]}
            if not codes & EXCUSES:
                yield waiter["id"], lane.name, _longest_idle(history, waiter, codes)


def _longest_idle(history, waiter, codes):
    if "unmeasured" in codes:
        return PATIENCE_OF_PROBES
    if codes & BETTER_LANE:
        routes = (layout.routes.get(waiter["route"]) for _, layout in history.layouts)
        return max(route["max_wait"] for route in routes if route) / 2 + LONGEST_IDLE
    return LONGEST_IDLE


def every_reply_has_a_record(history):
    for exchange in history.exchanges:
        record = history.records.get(exchange.request.number, {})
        if exchange.reply and record.get("id") != exchange.reply.headers["x-request-id"]:
            yield f"request {exchange.request.number} has no record"


def nothing_is_left_at_the_end(history):
    _, status = history.looks[-1]
    left = {
        "leases": sum(len(lane["streams"]) for lane in status["lanes"]),
        "waiters": status["queued"],
        "requests": status["process"]["requests"],
        "bytes of bodies": status["process"]["held"],
        "lanes that are down": sum(lane["state"] in ("down", "loading", "drained") for lane in status["lanes"]),
    }
    yield from (f"{count} {what}" for what, count in left.items() if count)


def nothing_crashes(history):
    if "Traceback" in history.log:
        yield history.log[history.log.index("Traceback") :][:3000]


CHECKS = (
    every_request_ends_whole_or_with_an_explicit_error,
    no_paused_request_fails_for_waiting,
    no_answer_is_paused_against_its_wish,
    no_engine_gets_more_than_its_lane_allows,
    exclusive_lanes_take_turns,
    keys_keep_to_their_limits,
    requests_run_only_where_they_may,
    floors_hold_while_nothing_goes_wrong,
    nobody_overtakes_a_like_request_of_higher_priority,
    no_lease_is_lost,
    no_lane_idles_beside_a_waiter_that_it_could_serve,
    every_reply_has_a_record,
    nothing_is_left_at_the_end,
    nothing_crashes,
)


def _arrivals(history):
    """Each stay, with those that were under way when it began.

    That leaves out one whose connection the gateway had just closed. Engines do not acknowledge a cancellation, so the
    next request, which comes on another connection, can reach an engine a moment before it notices.
    """
    under_way = []
    for stay in history.stays:
        under_way = [each for each in under_way if each.ended - IN_TRANSIT * each.abandoned > stay.began]
        yield stay, under_way
        under_way = [*under_way, stay]


def _near(spans, moments):
    """For each moment, the spans that have begun and are not long over. Both are given in order of time."""
    coming, near = deque(spans), []
    for at in moments:
        while coming and coming[0].began <= at:
            near.append(coming.popleft())
        near = [each for each in near if (each.ended or at) + IN_TRANSIT >= at]
        yield near


def _pauses(history, exchange):
    attempts = history.records.get(exchange.request.number, {}).get("attempts", ())
    return [each for each in attempts if each["outcome"] == "paused"]


def _goes_on(history, exchange, stay, drained_at):
    """A drained lane lets its requests finish, so it takes the rest of one that it has paused or read a slice of."""
    own = history.stays_by_number[stay.number]
    earlier = (each for each in own if each.lane == stay.lane and each.began <= drained_at + IN_TRANSIT)
    if any(each.abandoned or not each.job.length for each in earlier):
        return True
    # Only the record tells of an attempt that waited for its model to load, or was paused before its engine saw it.
    at = exchange.began
    for attempt in history.records[stay.number]["attempts"]:
        at += attempt["wait"]
        admitted_before = attempt["lane"].removesuffix(RENAMED) == stay.lane and at <= drained_at + IN_TRANSIT
        at += attempt["seconds"]
        if admitted_before and (attempt["outcome"] == "paused" or at >= stay.began):
            return True
    return False


def _may_have_turn(history, request, at):
    """A priority that is crowded out goes first, if it has no work on the lanes and has had time to earn its share."""
    lanes, priority = (
        history.scenario.layout.routes[request.route]["lanes"],
        history.records[request.number]["priority"],
    )
    peers = {number for number, record in history.records.items() if record["priority"] == priority}
    running = (stay for stay in history.stays if stay.began < at - IN_TRANSIT and stay.ended > at + IN_TRANSIT)
    if any(stay.number in peers and stay.lane in lanes for stay in running):
        return False
    present_since = at  # without a break
    for each in reversed(history.exchanges):
        if each.request.number in peers and each.began < present_since <= (each.ended or inf):
            present_since = each.began
    return (at - present_since) * LEAST_SHARE * len(lanes) >= TURN


def _is_out_of_time(history, exchange, at):
    """A paused request goes first once it has used up its `max_wait`."""
    max_wait = history.scenario.layout.routes[exchange.request.route]["max_wait"]
    return bool(_pauses(history, exchange)) and at - exchange.began >= max_wait


def _layouts(history, since, until):
    """Those in force at some time in between."""
    spans = pairwise([*history.layouts, (inf, None)])
    return [layout for (began, layout), (ended, _) in spans if began <= until and ended + IN_TRANSIT >= since]


def _at(history, moment):
    return f"at {moment - history.start:.3f} s"
