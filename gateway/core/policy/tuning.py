"""Every tuned number of the policy, with its reason. Times are seconds.

Figures in comments are from simulated fleets under public traces, as in docs/performance.md, with and without the term.
"""

# Promises

PREDICTION_ERROR = 0.1  # of a predicted first token; a start target with less to spare is at risk
WAIT_ERROR = 1.0  # more for an option that starts later, since the lengths of replies are guesses
AT_RISK = 0.5  # of a missed promise
DEFENCE_MARGIN = 0.3  # to notice that a reserve is running out, and for a preemption to reach the engine
SPARE = 1.0  # of a reserve, which less urgent work may not spend
# Tokens. Less urgent work leaves their prefill in a reserve too, for the next person. It costs 2% of batch work, and
# with LATE_FACTOR makes 96.6% of people good on one slow card, against 96.1%.
NEXT_PROMPT = 512
HORIZON = 256  # tokens within which a stream must be able to catch up with its floor, or that is lost for good
SOONEST_LOOK = 0.1  # between looks at a reserve that is low

# Costs, in seconds of a request's own delay

# Of a second of prefill or loading, which also delays others there. Agents: 94.9% good at 0.3, 95.6% at 1 or 2.5.
HARDWARE_WEIGHT = 1.0
BATCH_HARDWARE_WEIGHT = 4.0  # the same for batch work, whose own delay matters little
# More, of a second in which batch work reads what another lane has cached. From 8 to 20, the mean work of eight
# stretches of a trace is the same within their noise. A job on unlike lanes does 3% less at 20 than at 8.
REREAD_WEIGHT = 20
# Of a second of prefill, on a lane whose conversations fill its context pool. Agents: 96.6% good, against 95.3%.
CROWDING_WEIGHT = 3
# More, of a second of work that its preemptions lose. Where one lane loses its prompts, it adds 6% to the work done.
LOSS_WEIGHT = 5
BASE_PRICE = 0.1  # of a preemption that loses nothing: a request and a step
UNMEASURED_BONUS = 0.9  # a lane is taken to be this much quicker than a measured rival, so that it gets measured
KEEP_RESERVATION = 0.8  # of its cost; moving lets others in on both lanes, and could starve it
BACKFILL_DELAY = 0.05  # of a reservation's wait, by which a later request may lengthen it
KEPT_IDLE = 0.8  # for which idle hardware is kept from lower priorities, for a waiter that has passed it over

# Preemption

CHEAP_LOSS = 0.3  # a prefill is stopped and taken up at will only where a preemption loses less than this share of it
MOST_WASTE = 2  # whole prefills that a request may lose, so that it is never preempted in circles
MOST_RESTARTS = 3
NEARLY_DONE = 1.0  # an answer that must end within this is waited for, if a restart would lose more
MOST_PRUNED = 8  # victims; of more than these, none is tried for whether it could be spared

# Order

ASSUMED_START = 10  # the start target by which a request that has none is ordered
LATE_FACTOR = 3  # times its target, by which a request that will be late anyway is ordered
AMPLE_RESERVE = 120  # a preempted answer that has more waits like any request of its priority
SWAP_PATIENCE = 30  # for which a request that would evict a model lets that model's requests go first
SWAP_MARGIN = 2  # of its start target, for their answers to end
RESTART = 12  # for which waiters stay when their lane goes down: 10, and the time to notice its return

# Outside work

OUTSIDE_PATIENCE = 10  # for which it is waited for: about one reply
UNMEASURED_BATCH = 2  # times its predicted step, which a real llama.cpp has taken for two streams
LOST_FLOOR = 120  # the cost of a floor that it breaks. At 30, real llama.cpp lost 5% to 8% of floors to it.

# Caches

ASSUMED_PREFILL = 200  # tokens a second, on a lane that has not been timed
BATCH_IMPATIENCE = 0.25  # the cost to batch work of each second that it has waited for a leader
FOLLOWER_LEAD = 60  # by which batch work that has waited for a prefix goes before its equals
SPELL = 330  # for which a conversation of low priority keeps its place in a full cache
LONGEST_OUTSIDE = 675  # for which one waits for a place: a little over two spells
SPELL_PATIENCE = 0.75  # of its `max_wait`, for which a request waits for a cache at most
# Of a cache, to which conversations may grow before the oldest has to leave. They come in only up to its capacity: at
# 1.3 times that, 24 agents got 14.8 replies a minute, and at 0.85 or 1.05 times, 18.5.
MOST_GROWTH = 1.15
LONGEST_IDLE = 3  # for which a lane is kept idle for the conversations in its cache

# Fair shares

KEY_QUANTUM = 1.0  # slot-seconds by which a key must be ahead to go after the others; also each lease's deposit
LONGEST_LEAD = 30  # slot-seconds that a key can be ahead by when it starts to wait
# Users of one key who wait at once, each with a share and a line of their own. Any more have one between them,
# so that a key which names a new user in each request does not make admission slow.
MOST_SHARERS = 32
LEAST_SHARE = 0.11  # of a contended lane's time, for a lower priority: a tenth, and some for turns that come late
TURN = 1.0  # that a priority must be owed before it goes first
LONGEST_TURN = 10  # no more is ever owed, since more urgent work waits while it is paid
DEEPEST_DEBT = 30
# Of the time that a priority gets while nobody more urgent waits, the share that counts as debt. With none, it takes a
# turn from people just after it has had the lane to itself: with the rule that only the longer of two prefills gives
# way, 96.1% are good on one slow card, against 94.1%.
FREE_TIME = 0.1

# Bounds on the work of one admission

FRONT = 8  # waiters of a line that are looked at
BACKFILL_DEPTH = 4  # waiters that are looked at once every lane in question is reserved
LARGE_ROUTE, ENOUGH_OPTIONS = 32, 16  # past so many lanes, the best of so many options will do

# Estimates of a prompt

DOUBT, WIDE_DOUBT = 1.1, 2  # contexts; a prompt that is estimated at more plainly cannot fit
EQUALLY_FAST = 0.9  # of the fastest lane's speed, for a request that is served below its floor
