"""pacelane schema"""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tests.cli.running import pacelane

ROOT = Path(__file__).parents[2]
SHIPPED = [ROOT / "routes.yaml", ROOT / "deploy/compose/routes.yaml", *sorted(ROOT.glob("examples/*.yaml"))]


@pytest.fixture
async def schema():
    return json.loads((await pacelane("schema")).stdout)


def mistakes(schema, text):
    as_an_editor_sees_it = json.loads(json.dumps(YAML(typ="safe").load(text)))
    return [error.message for error in Draft202012Validator(schema).iter_errors(as_an_editor_sees_it)]


def test_it_is_a_schema_that_describes_every_key(schema):
    Draft202012Validator.check_schema(schema)
    sections = [schema, *schema["$defs"].values()]
    assert [key for each in sections for key, about in each["properties"].items() if "description" not in about] == []


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_shipped_files_pass(schema, path):
    assert mistakes(schema, path.read_text()) == []


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("lanes: {a: {url: '${URL}', slots: '${SLOTS}', model: 3.10}}", True),
        ("x-common: &common {url: 'http://a'}\nlanes: {a: *common}", True),
        ("lanes: {a: {url: 'http://a', slot: 2}}", False),
        ("lanes: {a: {url: 'http://a', slots: 0}}", False),
        ("lanes: {a: {url: 'http://a', engine: llama}}", False),
        ("lanes: {a: {model: m}}", False),
        ("routes: {}", False),
    ],
)
def test_it_allows_variables_and_anchors_and_marks_mistakes(schema, text, valid):
    assert (mistakes(schema, text) == []) == valid
