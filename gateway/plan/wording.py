"""A plan in words, for the terminal and the page alike."""

from gateway.plan.results import Figures, Plan, Search

NOTHING = "-"
NOTABLE_GAP = 0.1  # between the good share that was recorded and the one that is replayed
RULES = {
    "slots": "no free slot",
    "exclusive": "an exclusive partner",
    "context_pool": "a full context pool",
    "sparsity": "too many experts",
    "unmeasured": "an unmeasured speed",
    "speed": "a floor to keep",
    "stall": "a prefill's stall",
    "held": "earlier requests",
    "key_limit": "a key's limit",
    "cache": "a busy cache",
    "residency": "another model",
    "pausing": "a pause under way",
    "not_chosen": "a better lane",
    "down": "a lane that is down",
    "resting": "a resting lane",
    "drained": "a drained lane",
    "loading": "a model's load",
}


def heading(plan: Plan) -> str:
    return f"{plan.today.requests:,} requests from {plan.source}, over {duration(plan.seconds)}."


def answer(plan: Plan) -> str:
    """One sentence on what was asked."""
    if plan.search:
        # The value that was sought is among the changes, and the finding gives it.
        marks = "times the load" if plan.search.sought == "load" else "a floor of"
        return _under([change for change in plan.changes if marks not in change], _finding(plan.search))
    fleet = plan.changed or plan.today
    if fleet.good is not None:
        outcome = f"{percent(fleet.good)} of requests would be good"
        today = "" if plan.today.good is None else f"{percent(plan.today.good)} today"
    else:
        outcome = f"95% of requests would have their first token within {duration(fleet.wait_p95)}"
        today = f"{duration(plan.today.wait_p95)} today"
    really = plan.recorded.good if plan.recorded else None
    recorded = "" if really is None else f" ({percent(really)} as recorded)"
    if not plan.changed:
        return f"On today's fleet, {outcome}{recorded}."
    return _under(plan.changes, f"{outcome}, against {today}{recorded}" if today else outcome)


def _under(changes: list[str], outcome: str) -> str:
    conditions = " and ".join(each if each.startswith(("with ", "without ")) else f"with {each}" for each in changes)
    sentence = f"{conditions}, {outcome}." if changes else f"{outcome}."
    return sentence[0].upper() + sentence[1:]


def doubt(plan: Plan) -> str | None:
    """The one check that a plan can make of itself."""
    recorded, replayed = plan.recorded.good if plan.recorded else None, plan.today.good
    if recorded is None or replayed is None or abs(recorded - replayed) <= NOTABLE_GAP:
        return None
    return (
        f"The gateway recorded {recorded:.1%} of requests as good, and today's fleet replays as {replayed:.1%}. "
        "The fleet has changed since, or it met something that is not simulated, such as an outage or a model's load."
    )


def provenance(plan: Plan) -> str:
    which = "Recorded is what the gateway measured. The other" if plan.recorded else "These"
    return f"{which} figures are simulated: the real scheduler, on lanes modelled from their profiles."


def columns(plan: Plan) -> dict[str, Figures]:
    every = {"Recorded": plan.recorded, "Today": plan.today, "Changed": plan.changed}
    return {name: figures for name, figures in every.items() if figures}


def rows(plan: Plan) -> list[list[str]]:
    """Each is a label, and a cell for each of the `columns`. Rows with nothing to say are left out."""
    cells = [_cells(figures) for figures in columns(plan).values()]
    table = [[label, *(each[label] for each in cells)] for label in cells[0]]
    return [row for row in table if row[0] == "Good requests" or set(row[1:]) != {NOTHING}]


def _cells(figures: Figures) -> dict[str, str]:
    refused = ", ".join(f"{count:,} {_spelt(code)}" for code, count in figures.refusals.items())
    return {
        "Lanes": str(len(figures.lanes)),
        "Requests": f"{figures.requests:,}",
        "Good requests": percent(figures.good),
        "Started in time": percent(figures.starts_kept),
        "Floors kept": percent(figures.floors_kept),
        "Wait for the first token, median": duration(figures.wait_p50),
        "Wait for the first token, p95": duration(figures.wait_p95),
        "Batch work, tokens/s": NOTHING if figures.batch_rate is None else f"{figures.batch_rate:,.0f}",
        "A batch request takes, median": duration(figures.batch_p50),
        "Pauses": f"{figures.pauses:,}" if figures.pauses else NOTHING,
        "Refused": refused or "0",
        "Held most by": rule(figures.held[0].rule) if figures.held else "nothing",
    }


def rule(code: str) -> str:
    return RULES.get(code) or _spelt(code)


def _spelt(code: str) -> str:
    return code.replace("_", " ")


def _finding(search: Search) -> str:
    goal = f"{search.target * 100:g}% of requests good"
    if search.best is None:
        return f"no {search.sought} down to {search.trials[0].value:g} keeps {goal}"
    value = f"{search.best:g} tokens/s" if search.sought == "floor" else f"{search.best:g} times this traffic"
    return f"the highest {search.sought} that keeps {goal} is {'at least ' if search.at_limit else ''}{value}"


def cautions(plan: Plan) -> list[str]:
    lines = [note for note in plan.notes if note != doubt(plan)]  # which is shown beside the answer
    if not any(figures.judged for figures in columns(plan).values()):
        lines.append("No request has a floor or a start target, so none is judged good or bad.")
    thin = plan.today.thin | (plan.changed.thin if plan.changed else {})
    return lines + [f"The profile of {lane} is thin: {'; '.join(doubts)}." for lane, doubts in thin.items()]


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 300:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
