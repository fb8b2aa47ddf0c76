import pytest

from scripts.models import NAME
from tests.engines.real.sdks import openai_at

TEXTS = ["a dragon", "the capital of France"]


@pytest.fixture(scope="module")
def llama_cpp(model):
    with model.on_llama_cpp("--embeddings", "--pooling", "mean") as engine:
        yield engine


# With no format named, the SDK asks for base64 and decodes it.
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_equal_the_engines_own(gateway, route, engine, fields):
    direct = openai_at(engine).embeddings.create(model=NAME, input=TEXTS, **fields)

    reply = openai_at(gateway).embeddings.create(model=route, input=TEXTS, **fields)

    assert (reply.model, reply.usage.prompt_tokens) == (route, direct.usage.prompt_tokens)
    assert [len(item.embedding) for item in reply.data] == [576, 576]
    for item, expected in zip(reply.data, direct.data, strict=True):
        # How the engine happens to batch the texts moves the last digits.
        assert item.embedding == pytest.approx(expected.embedding, abs=0.01)
