"""What must hold in every history. Each check yields a sentence for each breach.

None imports the scheduler's numbers, or takes the gateway's reasons as an excuse. `promises.py` has those about time.
"""

from collections import Counter
from itertools import filterfalse, pairwise
from math import inf

from gateway.simulator import words
from tests.simulation.oracle import Oracle
from tests.simulation.promises import PROMISES, REACTION
from tests.simulation.scenario import RENAMED

MOST_RESTARTS = 3
MOST_PAUSES_A_SECOND = 5
QUIET_TO_STOP = 1  # seconds with no stream, in which llama.cpp stops a reply that it does not stream
LANE_ERRORS = ("lane_failed", "lane_timeout", "no_lane_available")


def breaches(history):
    oracle = Oracle(history)
    return [f"{check.__name__}: {breach}" for check in CHECKS for breach in check(history, oracle)]


# The clients' side


def every_request_ends_whole_or_with_an_explicit_error(history, oracle):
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
        elif not _error_fits(history, oracle, exchange):
            yield f"request {request.number} has an error that nothing explains: {reply}"


def _error_fits(history, oracle, exchange):
    """Whether what the error says was so."""
    began, ended = exchange.began, exchange.ended
    routes = history.routes_of(exchange, ended)
    match exchange.error_code:
        case "queue_timeout":
            return ended - began >= min(route["max_wait"] for route in routes)
        case "start_unreachable":  # whether it was reachable is a promise of its own
            refuses = any(route["late"] == "refuse" for route in routes)
            return refuses and exchange.request.start_within and not history.token_times(exchange)
        case "floor_unreachable":
            refuses = exchange.request.floor or any(route["below_floor"] == "refuse" for route in routes)
            return refuses and any(oracle.floors_of(exchange)) and not oracle.able_lanes(exchange, ended)
        case code if code in LANE_ERRORS:
            troubled = oracle.is_troubled(oracle.lanes_of(exchange, ended), began, ended)
            return troubled and not oracle.able_lanes(exchange, ended)
    return False


def no_request_fails_for_having_been_paused(history, oracle):
    """pausing.md: only the loss of its lanes fails a paused request."""
    for exchange in history.exchanges:
        pauses = _pauses(oracle, exchange)
        if pauses and exchange.ended and exchange.outcome not in ("whole", "left"):
            lost = oracle.is_troubled(oracle.lanes_of(exchange, exchange.ended), exchange.began, exchange.ended)
            if not (lost and exchange.outcome in LANE_ERRORS):
                yield f"request {exchange.request.number} was paused, and ended with {exchange.outcome}"


# The engines' side


def only_answers_that_can_give_way_are_paused(history, oracle):
    """pausing.md: `pause: never` holds, and so does a stream that could not be resumed, once it has begun."""
    for exchange in history.exchanges:
        request = exchange.request
        if request.pause == "never" or (request.stream and (request.special or request.api == "completions")):
            for stay in _pauses(oracle, exchange):
                if stay.token_times and stay.token_times[0] + history.in_transit < stay.ended:
                    yield f"request {request.number} was paused in mid-answer {history.at(stay.ended)}"


def a_request_is_restarted_only_a_few_times(history, oracle):
    """pausing.md: an answer that cannot be resumed is thrown away, three times at most."""
    for exchange in history.exchanges:
        paused, stays = _pauses(oracle, exchange), [stay for stay in history.stays_of(exchange) if stay.token_times]
        restarts = sum(
            stay in paused and len(stay.token_times) > 1 and after.job.length == exchange.request.tokens
            for stay, after in pairwise(stays)
        )
        if restarts > MOST_RESTARTS:
            yield f"request {exchange.request.number} was restarted {restarts} times"


def nothing_is_paused_for_nobody(history, oracle):
    """pausing.md: a pause is for a request that waits, or for a stream with a floor."""
    for exchange in history.exchanges:
        for stay in _pauses(oracle, exchange):
            since = stay.ended - 1 - oracle.seconds_to_yield([stay.lane])  # it may end its word or its step first
            others = (each for each in history.exchanges if each.began < stay.ended and since < (each.ended or inf))
            if not any(each is not exchange for each in others):
                yield f"request {exchange.request.number} was paused for nobody {history.at(stay.ended)}"


def nothing_is_paused_in_circles(history, oracle):
    """Within a second, a request is paused a few times at most, besides once for each request that arrives."""
    for exchange in history.exchanges:
        times = [stay.ended for stay in _pauses(oracle, exchange)]
        for at in times[MOST_PAUSES_A_SECOND:]:
            arrivals = sum(at - 1 < each.began <= at for each in history.exchanges)
            if sum(at - 1 < each <= at for each in times) > MOST_PAUSES_A_SECOND + arrivals:
                yield f"request {exchange.request.number} was paused in circles {history.at(at)}"
                break


def an_answer_keeps_to_one_model(history, oracle):
    for exchange in history.exchanges:
        stays = [stay for stay in history.stays_of(exchange) if stay.token_times]
        for before, stay in pairwise(stays):
            goes_on = words(1) in stay.job.prompt.rpartition("Request")[2]
            if goes_on and stay.lane.model != before.lane.model:
                yield f"request {exchange.request.number} went on with another model {history.at(stay.began)}"


def no_engine_gets_more_than_its_lane_allows(history, oracle):
    for stay, others in _arrivals(history, oracle):
        batch = 1 + sum(other.lane == stay.lane and bool(other.job) for other in others)
        if stay.job and batch > stay.lane.most_streams:
            yield f"{stay.lane.name} held {batch} requests {history.at(stay.began)}"


def no_load_would_evict_a_model_that_is_answering(history, oracle):
    """models.md: a server is never asked for more models at once than it has room for."""
    for stay, others in _arrivals(history, oracle):
        server = stay.lane.server
        models = {each.lane.model for each in (stay, *others) if each.lane.server == server}
        if server.room and len(models) > server.room:
            yield f"{server.name} was asked for {sorted(models)} at once {history.at(stay.began)}"


def exclusive_lanes_take_turns(history, oracle):
    for stay, others in _arrivals(history, oracle):
        running = {each.lane.name for each in (stay, *others) if each.lane.exclusive}
        if stay.lane.exclusive and len(running) > 1:
            yield f"{sorted(running)} ran together {history.at(stay.began)}"


def keys_keep_to_their_limits(history, oracle):
    key_of = {request.number: request.key for request in history.scenario.requests}
    for stay, others in _arrivals(history, oracle):
        key = key_of.get(stay.number)
        limit = history.scenario.keys.get(key, {}).get("max_streams")
        if limit and sum(key_of.get(other.number) == key for other in others) >= limit:
            yield f"the key {key} went over {limit} streams {history.at(stay.began)}"


def requests_run_only_where_they_may(history, oracle):
    drains = [each for each in history.troubles if each.mishap.kind == "drain"]
    for stay in history.stays:
        if not (exchange := oracle.exchange_of(stay)):
            continue
        where = f"request {stay.number} entered {stay.lane.name} {history.at(stay.began)}"
        if stay.lane not in oracle.lanes_of(exchange, stay.began):
            yield f"{where}, which is not on its route"
        for drain in drains:
            since, until = drain.began + REACTION + history.in_transit, drain.ended - history.in_transit
            drained = drain.mishap.lane == stay.lane.name and since < stay.began < until
            if drained and not _may_have_begun(history, oracle, exchange, stay.lane, since):
                yield f"{where}, which was drained"
        if exchange.ended and stay.ended > _stopped_by(history, stay, exchange.ended):
            yield f"{where}, and stayed after its client had gone"


def _stopped_by(history, stay, left_at):
    """pausing.md: a reply that llama.cpp does not stream outlives its client while the lane streams another."""
    until = left_at + history.in_transit
    if stay.lane.server.dialect == "llama.cpp" and not stay.streamed:
        for other in history.stays:
            if other.lane == stay.lane and other.streamed and other.began <= until and left_at <= other.ended:
                until = max(until, other.ended + QUIET_TO_STOP)
    return until


def _may_have_begun(history, oracle, exchange, lane, drained_at):
    """A drained lane lets its requests finish, so it takes the rest of one that it has paused or read a slice of."""
    earlier = (stay for stay in history.stays if stay.lane == lane and exchange.began < stay.began < drained_at)
    unseen = oracle.is_troubled([lane], exchange.began, drained_at, admin=False, recovering=False)
    return any(history.may_serve(stay, exchange) for stay in earlier) or (unseen and exchange.began < drained_at)


# The gateway's own account


def no_lease_is_lost(history, oracle):
    """Leases and waiters are those of clients that are still there, and all that an engine runs has a lease.

    So a reply that its engine goes on with, after its client has left, keeps its lease until the engine ends it.
    """
    slack = 2 * history.in_transit
    lives = [
        (each.began, max([each.ended or inf, *(stay.ended for stay in history.stays_of(each))]))
        for each in history.exchanges
    ]
    for at, status in history.looks:
        clients = sum(began - slack <= at <= ended + slack for began, ended in lives)
        known = status["queue"] + [stream for lane in status["lanes"] for stream in lane["streams"]]
        if (count := len({each["id"] for each in known if each["route"] != "(probe)"})) > clients:
            yield f"{count} leases and waiters for {clients} clients {history.at(at)}"
        stays = (stay for stay in history.stays if stay.began + slack < at < stay.ended - slack)
        running = Counter(stay.lane.name for stay in filterfalse(oracle.is_question, stays))
        for lane in status["lanes"]:
            running[lane["name"].removesuffix(RENAMED)] -= len(lane["streams"])
        for name in +running:
            # A replica that has reloaded does not list the other's streams on a lane that it has dropped.
            if history.scenario.replicas == 1 or all(name in layout.names for _, layout in history.layouts):
                yield f"{name} ran a request that had no lease {history.at(at)}"


def every_reply_has_a_record(history, oracle):
    for exchange in history.exchanges:
        record = history.records.get(exchange.request.number, {})
        if exchange.reply and record.get("id") != exchange.reply.headers["x-request-id"]:
            yield f"request {exchange.request.number} has no record"


def nothing_is_left_at_the_end(history, oracle):
    for status in history.last_looks:
        left = {
            "leases": sum(len(lane["streams"]) for lane in status["lanes"]),
            "waiters": status["queued"],
            "requests": status["process"]["requests"],
            "bytes of bodies": status["process"]["held"],
            "lanes that are down": sum(lane["state"] in ("down", "loading", "drained") for lane in status["lanes"]),
            "ledger that is not connected": not status["ledger"]["connected"],
        }
        yield from (f"{count:d} {what}" for what, count in left.items() if count)


def nothing_crashes(history, oracle):
    if "Traceback" in history.log:
        yield history.log[history.log.index("Traceback") :][:3000]
    if "Redis cannot be reached" in history.log:
        yield "a replica lost a Redis that was there"


CHECKS = (
    every_request_ends_whole_or_with_an_explicit_error,
    no_request_fails_for_having_been_paused,
    only_answers_that_can_give_way_are_paused,
    a_request_is_restarted_only_a_few_times,
    nothing_is_paused_for_nobody,
    nothing_is_paused_in_circles,
    an_answer_keeps_to_one_model,
    no_engine_gets_more_than_its_lane_allows,
    no_load_would_evict_a_model_that_is_answering,
    exclusive_lanes_take_turns,
    keys_keep_to_their_limits,
    requests_run_only_where_they_may,
    *PROMISES,
    no_lease_is_lost,
    every_reply_has_a_record,
    nothing_is_left_at_the_end,
    nothing_crashes,
)


def _arrivals(history, oracle):
    """Each stay, with those that were under way when it began.

    That leaves out one whose connection the gateway had just closed. Engines do not acknowledge a cancellation, so the
    next request, which comes on another connection, can reach an engine a moment before it notices.
    """
    under_way = []
    for stay in filterfalse(oracle.is_question, history.stays):
        under_way = [each for each in under_way if each.ended - history.in_transit * each.abandoned > stay.began]
        yield stay, under_way
        under_way = [*under_way, stay]


def _pauses(oracle, exchange):
    """The stays that the gateway cut short by its own choice, and not for a mishap."""
    return [
        stay
        for stay in oracle.interruptions(exchange)
        if not oracle.is_troubled(oracle.hardware_of(stay.lane), stay.began, stay.ended, admin=False, recovering=False)
    ]
