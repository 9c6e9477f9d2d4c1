"""Sharing work among cards. Here a card is a name, and is its own evaluator."""

import contextlib
import itertools
import time

import pytest

from autogemm.errors import CardLostError
from autogemm.tuning.machines import Deadline, Machines


class Named(Machines):
    def __init__(self):
        self.events = []

    @contextlib.contextmanager
    def evaluator(self, card, interrupt):
        self.events.append(f"open {card}")
        yield card
        self.events.append(f"close {card}")


def test_a_card_is_opened_once_and_one_that_stands_by_never():
    where = Named()
    assert where.share([where.events.append] * 2, ["a", "b"], 1, Deadline()) == ["a", "b"]
    assert where.events == ["open a", "a", "a", "close a"]


@pytest.mark.parametrize("at_once", [1, 2])
def test_the_task_of_a_lost_card_goes_to_another(at_once):
    lost, ran = [], []

    def task(card):
        if not lost:
            lost.append(card)
            time.sleep(0.1)  # the other card has run out of work
            raise CardLostError(card)
        ran.append(card)

    assert Named().share([task], ["a", "b"], at_once, Deadline()) == ran == list({"a", "b"} - {*lost})


def test_no_more_tasks_are_drawn_once_every_card_is_lost():
    def task(card):
        raise CardLostError(card)

    assert Named().share(itertools.repeat(task), ["a", "b"], 2, Deadline()) == []


def test_an_error_on_one_card_ends_the_wait_of_another():
    deadline = Deadline()

    def wait(_):
        while True:
            deadline.interrupt()
            time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        Named().share([wait, lambda _: 1 / 0], ["a", "b"], 2, deadline)


def test_no_task_starts_in_the_time_that_is_kept_for_the_last_race():
    ran = []
    assert (Named().share([ran.append] * 100, ["a"], 1, Deadline(0.5)), ran) == (["a"], [])
