"""A model that its server passes on to another takes none of that server's room."""

from dataclasses import replace

from tests.core.test_loading import Boxes


class WithRemote(Boxes):
    """The model c is remote."""

    def _report(self, n):
        report = super()._report(n)
        models = tuple(replace(facts, remote=True) if facts.model == "c" else facts for facts in report.models)
        return report._replace(models=models)


def test_a_remote_model_does_not_wait_for_room():
    world = WithRemote("a", room=1)
    assert [world.ask(model).lane for model in "ac"] == ["a0", "c0"]


def test_nor_does_its_answer_hold_a_load_back():
    world = WithRemote("ac", room=1)
    assert [world.ask(model).lane for model in "cb"] == ["c0", "b0"]
