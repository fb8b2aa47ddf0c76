"""Mistakes in `dispatch` and `steps` are found when the file is read."""

from pathlib import Path

import pytest

from gateway.config.loading import parse
from gateway.config.mistakes import ConfigError

HEAD = "lanes: {a: {url: 'http://localhost:1'}}\nroutes:\n  small: {lanes: [a], aliases: [tiny]}\n  big: {lanes: [a]}\n"


def read(routes):
    """`routes` starts on line 5."""
    return parse(f"{HEAD}  {routes}\n".encode(), Path("routes.yaml"), {})


def steps(*entries, more=""):
    """The first step is on line 7."""
    return "r:\n    steps:\n" + "".join(f"      - {entry}\n" for entry in entries) + f"    {more}"


def dispatch(ask="small", choices="{big: Hard}", default="big"):
    return f"r:\n    dispatch:\n      ask: {ask}\n      choices: {choices}\n      default: {default}"


@pytest.mark.parametrize(
    ("routes", "line", "phrase"),
    [
        (dispatch(ask="smal"), 7, "`small`"),
        (dispatch(choices="{big: Hard, bigg: Harder}"), 8, "bigg"),
        (dispatch(choices="{}"), 8, "empty"),
        (dispatch(default="bigg"), 9, "`big`"),
        (dispatch() + "\n      timeout: 0", 10, "greater than 0"),
        (dispatch() + "\n      timeot: 1", 10, "`timeout`"),
        (steps("{route: smal}"), 7, "`small`"),
        (steps("{prompt: Hi}"), 7, "route"),
        (steps("{route: big, promt: Hi}"), 7, "`prompt`"),
        (steps("{route: small}", "{route: big, require: '(PASS'}"), 8, "require"),
        (steps("{route: big, require: 'a{99999999999999999999}'}"), 7, "require"),
        (steps("{name: draft, route: small}", "{route: big, prompt: 'See {drafft}'}"), 8, "draft"),
        (steps("{route: small, prompt: '{later}'}", "{name: later, route: big}"), 7, "later"),
        (steps("{name: own, route: small, prompt: '{own}'}"), 7, "own"),
        (steps("{name: twice, route: small}", "{name: twice, route: big}"), 8, "twice"),
        (steps("{name: input, route: small}"), 7, "input"),
        (steps("{name: draft, route: small}", more="reply: '{draft} {review}'"), 8, "review"),
        ("r: {steps: []}", 5, "steps"),
        ("r: {lanes: [a], reply: '{input}'}", 5, "steps"),
        ("r: {lanes: [a], steps: [{route: big}]}", 5, "steps"),
    ],
)
def test_a_mistake_has_its_line(routes, line, phrase):
    with pytest.raises(ConfigError) as caught:
        read(routes)
    assert any(f"routes.yaml:{line}: " in each and phrase in each for each in str(caught.value).splitlines()), (
        caught.value
    )


@pytest.mark.parametrize(
    "routes",
    [
        steps("{route: r}"),
        dispatch(ask="r"),
        dispatch(choices="{big: Hard, r: Again}"),
        dispatch(choices="{s: Hard}", default="s") + "\n  s: {steps: [{route: t}]}\n  t: {steps: [{route: r}]}",
    ],
    ids=["a step", "the router", "a choice", "three routes"],
)
def test_a_cycle_is_a_mistake(routes):
    with pytest.raises(ConfigError, match=r"routes\.yaml:\d+: routes\.\w.*(cycle|itself)"):
        read(routes)


def test_two_paths_to_one_route_are_no_cycle():
    config = read(dispatch() + "\n  s: {steps: [{route: r}, {route: big}, {route: r}]}")
    assert len(config.routes["s"].steps) == 3


def test_json_and_dollars_in_a_prompt_or_pattern_are_text():
    (step,) = (
        read(steps("""{route: big, prompt: 'Answer {"ok": true} for ${input}', require: '^a{2}$'}""")).routes["r"].steps
    )
    assert step.prompt == 'Answer {"ok": true} for ${input}'
