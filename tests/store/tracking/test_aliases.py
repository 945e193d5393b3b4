"""Promotions that reach for one alias at the same moment."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.core.errors import PromotionRefused, RunError
from pipeline.run import promotion
from pipeline.store.tracking import versions


def register(client, count):
    name = uuid.uuid4().hex
    client.create_registered_model(name)
    numbers = [
        int(client.create_model_version(name, "s3://models/a").version) for _ in range(count)
    ]
    return [versions.find_version(client, name, number) for number in numbers]


def before_each_move(client, monkeypatch, action):
    move = client.set_registered_model_alias

    def act_and_move(*arguments):
        action()
        move(*arguments)

    monkeypatch.setattr(client, "set_registered_model_alias", act_and_move)


@pytest.mark.parametrize("kind", ["store", pytest.param("server", marks=pytest.mark.service)])
def test_of_the_versions_that_reach_for_an_alias_at_once_one_gets_it(kind, request, monkeypatch):
    client = request.getfixturevalue(kind)
    rivals, together = register(client, 3), threading.Barrier(3)
    before_each_move(client, monkeypatch, lambda: time.sleep(0.2))

    def reach(version):
        together.wait()
        return versions.move_alias(client, version, "a", None)

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(reach, rivals))
    model = client.get_registered_model(rivals[0].name)
    assert (answers, model.tags) == ([int(model.aliases["a"])] * 3, {})


def test_a_stalled_promotion_loses_its_turn_and_says_so(store, monkeypatch):
    first, second = register(store, 2)
    monkeypatch.setattr(versions, "ABANDONED_SECONDS", 0)
    waiting, answers = [second], []

    def let_the_other_pass():
        if waiting:
            answers.append(versions.move_alias(store, waiting.pop(), "a", None))

    before_each_move(store, monkeypatch, let_the_other_pass)
    with pytest.raises(RunError, match="may have undone that one"):
        versions.move_alias(store, first, "a", None)
    assert (answers, store.get_registered_model(first.name).tags) == ([2], {})


def test_the_loser_names_the_winner_and_is_recorded_as_refused(store, shared_store):
    holder, winner, loser = register(store, 3)
    store.set_registered_model_alias(winner.name, "a", str(winner.number))
    with pytest.raises(PromotionRefused, match=r"Version 2 took \w+@a meanwhile"):
        promotion._move_alias(shared_store, loser, "a", holder, {"outcome": "promoted"})
    assert versions.find_version(store, winner.name, "a") == winner
    assert store.get_model_version(loser.name, "3").tags["promotion.a.outcome"] == "refused"
