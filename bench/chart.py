"""The floor benchmarks' bar chart, as SVG."""

from html import escape

from bench import report

WIDTH, MARGIN, LETTER, FIGURE = 880, 24, 7, 76  # pixels; FIGURE is the room after the longest bar
HEAD, HEADING, ROW, GAP = 104, 24, 24, 16

# It paints its own background, so it stays readable on a page whose theme differs from the system's.
STYLE = """
svg { --paper: #ffffff; --ink: #1f2328; --soft: #59636e; --rule: #d1d9e0; --ours: #0969da; --theirs: #8c959f; }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --rule: #3d444d; --ours: #4493f8; --theirs: #656c76; }
}
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: var(--ink); }
.title { font-size: 17px; font-weight: 600; }
.strong { font-weight: 600; }
.soft { fill: var(--soft); }
.paper { fill: var(--paper); stroke: var(--rule); }
.ours { fill: var(--ours); }
.theirs { fill: var(--theirs); }
line { stroke: var(--rule); }
"""


def draw(title, note, columns, groups):
    """`groups` maps a heading to its results, Pacelane's first.

    A column is a name, a function that gives a result's value, and that value's format. It has one scale, from zero.
    """
    results = [result for group in groups.values() for result in group]
    longest = [max(filter(float("inf").__gt__, map(value, results)), default=0) or 1 for _, value, _ in columns]
    first_left = 2 * MARGIN + LETTER * max(len(result.name) for result in results)
    column_width = (WIDTH - MARGIN - first_left) // len(columns)
    lefts = [first_left + column_width * number for number in range(len(columns))]
    parts = [_text(MARGIN, 36, title, "title"), _text(MARGIN, 57, note, "soft")]
    parts += [_text(left, HEAD - 12, name, "soft") for left, (name, _, _) in zip(lefts, columns, strict=True)]
    y = HEAD
    for heading, group in groups.items():
        parts.append(f'<line x1="{MARGIN}" x2="{WIDTH - MARGIN}" y1="{y}" y2="{y}"/>')
        y += HEADING
        parts.append(_text(MARGIN, y, heading, "strong"))
        for result in group:
            y += ROW
            whose = "ours" if result is group[0] else "theirs"
            parts.append(_text(MARGIN, y, result.name))
            for left, most, (_, value, form) in zip(lefts, longest, columns, strict=True):
                length = (column_width - FIGURE) * min(value(result) / most, 1)
                parts.append(f'<rect class="{whose}" x="{left}" y="{y - 12}" width="{length:.1f}" height="15" rx="2"/>')
                parts.append(_text(round(left + length) + 6, y, form.format(value(result))))
        y += GAP
    height = y + 4
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">',
            f"<title>{escape(title)}</title><desc>{escape(note)}</desc><style>{STYLE}</style>",
            f'<rect class="paper" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def save(path, svg):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(svg, encoding="utf-8")
    report.progress(f"Wrote {path}")


def _text(x, y, words, style=None):
    attribute = f' class="{style}"' if style else ""
    return f'<text x="{x}" y="{y}"{attribute}>{escape(words)}</text>'
