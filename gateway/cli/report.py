"""`pacelane report`: the measured profiles as a table that can be published."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import click

from gateway.core.model.speed.curve import HINT_TOKENS, Curve
from gateway.runtime.profiles import Saved, Store, default_state_dir

COLUMNS = {
    "model": "Model",
    "quantization": "Quantization",
    "engine": "Engine",
    "gpus": "GPUs",
    "context": "Context",
    "decode_tok_s": "Decode tok/s",
    "decode_at_tokens": "At tokens",
    "prefill_tok_s": "Prefill tok/s",
    "most_streams": "Most streams",
    "total_tok_s": "Their total tok/s",
    "joules_per_token": "J/token",
    "samples": "Samples",
}
TEXT_COLUMNS = 4

Row = Sequence[str | float | None]


@click.command("report")
@click.option("--state-dir", envvar="PACELANE_STATE_DIR", type=click.Path(file_okay=False, path_type=Path),
              show_envvar=True, help="The gateway's --state-dir. Default: the same as for `serve`.")  # fmt: skip
@click.option("--format", "style", type=click.Choice(["markdown", "csv"]), default="markdown", show_default=True)
def command(state_dir: Path | None, style: str) -> None:
    """Print the measured speeds as a table, with no host name, address or path."""
    folder = state_dir or default_state_dir()
    rows = [_row(saved) for saved in Store(folder).saved() if saved.samples]
    if not rows:
        raise click.ClickException(
            f"No lane has been measured in {folder}. Send the gateway some requests or run `pacelane calibrate`, "
            "or give the gateway's --state-dir."
        )
    rows.sort(key=lambda row: [str(cell).lower() for cell in row])
    click.echo(_csv(rows) if style == "csv" else _markdown(rows), nl=False)


def _row(saved: Saved) -> Row:
    about, curve = saved.about, saved.profile().curve
    batches = [batch for batch in curve.batches if curve.evidence(batch) > HINT_TOKENS]
    alone, context = _speed(curve, 1) if 1 in batches else (None, None)
    most = max(batches, default=None)
    prefill = next((times for times in reversed(saved.prefills) if times), None)  # of the longest prompts
    return (
        _public(about.model),
        _public(about.quantization or ""),
        about.engine,
        _gpus(about.gpus),
        about.context,
        alone and round(alone, 1),
        context,
        round(1 / median(prefill)) if prefill else None,
        most,
        most and round(most * _speed(curve, most)[0], 1),
        round(saved.joules / saved.metered, 2) if saved.metered else None,
        saved.count,
    )


def _speed(curve: Curve, batch: int) -> tuple[float, int]:
    """One stream's speed in this batch, at the context that its samples typically had, and that context."""
    context = median(sample.context for sample in curve.samples if sample.batch == batch)
    step, _ = curve.predict(batch, context) or (float("inf"), 0)
    return 1 / step, round(context)


def _gpus(names: list[str] | None) -> str:
    if names == []:
        return "CPU"
    return " + ".join(f"{count} x {name}" for name, count in Counter(map(_public, names or ())).items())


def _public(name: str) -> str:
    """Engines name a model by its path, its URL or its registry, so only the last part of a name is kept."""
    name = re.sub(r"^\w+://[^/]*|\?.*", "", name, flags=re.DOTALL)
    if cached := re.search(r"models--[^/\\]+?--([^/\\]+)[/\\]snapshots[/\\]\w+[/\\]?$", name):
        return _public(cached[1])  # in Hugging Face's cache, the last part is only a hash
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    last = re.sub(r"(?<![\d.])\d{1,3}(\.\d{1,3}){3}(:\d+)?", "", last)
    return "".join(character for character in last if character.isprintable()).strip()


def _csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from taking a name for a formula, a number or a date."""
    cell = cell.replace(";", ",")  # in some locales a spreadsheet starts a new cell there
    return f"'{cell}" if re.fullmatch(r"[=+@-].*|[\d.][\d.,:%eE+ -]*|(?i:true|false)", cell) else cell


def _markdown(rows: Sequence[Row]) -> str:
    cells = [[re.sub(r"[\\|*`<>\[\]&~]", r"\\\g<0>", "" if c is None else str(c)) for c in row] for row in rows]
    table = [list(COLUMNS.values()), *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * (width - 1) + ("-" if i < TEXT_COLUMNS else ":") for i, width in enumerate(widths)])
    padded = (
        (cell.ljust(widths[i]) if i < TEXT_COLUMNS else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in table
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in padded)
