"""A plan as one HTML page, with no script and no outside asset."""

from collections.abc import Iterator
from html import escape

from gateway.plan import charts, wording
from gateway.plan.charts import Axis
from gateway.plan.results import Plan, Search

SHARE = Axis(1, 0.25, lambda share: f"{share:.0%}")
STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --rule: #d8dee4; --paper: #fff;
  --today: #b45309; --changed: #0969da }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --rule: #363d46; --paper: #0f1318;
  --today: #f0a04b; --changed: #58a6ff } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1120px;
  margin: 0 auto; padding: 20px 16px; overflow-wrap: anywhere }
h1 { font-size: 22px; line-height: 1.3; margin: 0 0 8px } h2 { font-size: 16px; margin: 0 } p { margin: 4px 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 28px 48px;
  margin: 24px 0 }
.doubt { padding: 6px 12px; border-left: 3px solid var(--today) }
.soft, li { color: var(--soft) } ul { padding-left: 20px }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { padding: 4px 0 4px 12px; border-bottom: 1px solid var(--rule); text-align: right }
tr > :first-child { text-align: left; padding-left: 0; font-weight: 400 }
.recorded { color: var(--soft) }
.today { color: var(--today) } .changed { color: var(--changed) } .key { margin-right: 14px; white-space: nowrap }
.plot { padding: 14px 24px 28px 56px } svg { display: block; width: 100%; overflow: visible }
text { font-size: 12px; fill: var(--soft) } text.name { font-size: 13px; fill: var(--ink) }
g line { stroke: currentColor; stroke-width: 2 } g.today line { stroke-dasharray: 4 3 }
@media (max-width: 480px) { h1 { font-size: 19px } table { font-size: 13px } th, td { padding-left: 8px } }
circle, rect { fill: currentColor } .grid { stroke: var(--rule) } .goal { stroke: var(--ink); stroke-dasharray: 2 4 }
"""


def page(plan: Plan) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Pacelane plan (simulated)</title><style>{STYLE}</style>"
    )
    parts = [f"<h1>{escape(wording.answer(plan))}</h1>"]
    parts += [f'<p class="doubt">{escape(doubt)}</p>'] if (doubt := wording.doubt(plan)) else []
    parts.append(f'<p class="soft">{escape(wording.heading(plan))} {wording.provenance(plan)}</p>')
    parts += ["<main>", *(f"<section>{section}</section>" for section in _sections(plan)), "</main>"]
    if cautions := wording.cautions(plan):
        parts += ["<h2>What is assumed</h2><ul>", *(f"<li>{escape(line)}</li>" for line in cautions), "</ul>"]
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _sections(plan: Plan) -> Iterator[str]:
    yield _table(plan)
    if plan.search:
        yield _search(plan.search)
    columns = wording.columns(plan)
    key = "".join(f'<span class="key {name.lower()}">● {name}</span> ' for name in columns)
    time = _time_axis(plan.seconds)
    if any(figures.judged for figures in columns.values()):
        title = "Good requests over time"
        good = {name: [(each.at, each.good) for each in figures.periods] for name, figures in columns.items()}
        yield f"<h2>{title}</h2>{key}{charts.lines(title, good, time, SHARE)}"

    title = "Wait for the first token over time, p95"
    waits = {name: [(each.at, each.wait_p95) for each in figures.periods] for name, figures in columns.items()}
    longest = max(wait or 0 for points in waits.values() for _, wait in points)
    seconds = Axis.up_to(longest, lambda wait: f"{round(wait, 3):g} s")
    yield f"<h2>{title}</h2>{key}{charts.lines(title, waits, time, seconds)}"

    title = "Time in the queue, by the rule that held requests"
    held: dict[str, dict[str, float]] = {}
    for name, figures in columns.items():
        for each in figures.held:
            heading = wording.rule(each.rule).capitalize()
            held.setdefault(heading, dict.fromkeys(columns, 0))[name] = each.seconds
    drawing = f"<p>{key}</p>{charts.bars(title, held, wording.duration)}" if held else "<p>No request waited.</p>"
    yield f"<h2>{title}</h2>{drawing}"


def _table(plan: Plan) -> str:
    head = "".join(f'<th scope="col" class="{name.lower()}">{name}</th>' for name in wording.columns(plan))
    rows = (
        f'<tr><th scope="row">{label}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in cells)}</tr>'
        for label, *cells in wording.rows(plan)
    )
    return f"<table><tr><td></td>{head}</tr>{''.join(rows)}</table>"


def _search(search: Search) -> str:
    title, unit = f"Good requests by {search.sought}", " tok/s" if search.sought == "floor" else "×"
    tried = Axis.up_to(search.trials[-1].value, lambda value: f"{value:g}{unit}")
    points = [(trial.value, trial.good) for trial in search.trials]
    drawing = charts.lines(title, {"Changed": points}, tried, SHARE, goal=search.target)
    return f'<h2>{title}</h2><span class="soft">The dotted line is the goal.</span>{drawing}'


def _time_axis(seconds: float) -> Axis:
    """From the first request, in a unit that suits the length."""
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 300 else ("s", 1)
    in_units = Axis.up_to(seconds / size, str)
    return Axis(in_units.top * size, in_units.step * size, lambda at: f"{round(at / size, 2):g} {unit}")
