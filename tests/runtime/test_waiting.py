"""A waiter stays awake only while that pays. Its clock is one that each look and each sleep moves on."""

import pytest

from lagrad.runtime import waiting


class World:
    """Stands for the clock and for a poll, whose next message comes at `due`."""

    def __init__(self):
        self.now, self.due, self.look, self.sleeps, self.looks = 1.0, 0.0, 1e-5, 0, 0

    def poll(self, milliseconds):
        self.sleeps += milliseconds > 0
        self.looks += milliseconds == 0
        self.now = max(min(self.due, self.now + milliseconds / 1e3), self.now + self.look)
        return [(0, 1)] if self.now >= self.due else []

    def monotonic(self):
        return self.now

    def deliver(self, waiter, seconds, count):
        self.sleeps = self.looks = 0
        for _ in range(count):
            self.due = self.now + seconds
            while not waiter.wait(20):
                pass


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(waiting, "time", made := World())
    return made


def test_it_stays_awake_through_short_waits_and_sleeps_through_long_ones(world):
    waiter = waiting.Waiter(world, 0.005)
    world.deliver(waiter, 0.001, 50)
    assert world.sleeps == 0
    world.deliver(waiter, 0.1, 50)
    assert world.looks * world.look <= 1.01 * 0.005
    world.deliver(waiter, 0.001, 50)
    assert world.sleeps == 1


def test_it_stays_awake_no_longer_than_it_is_allowed(world):
    waiter = waiting.Waiter(world, 0.0002)
    world.deliver(waiter, 0.0001, 50)
    assert world.sleeps == 0
    world.deliver(waiter, 0.001, 50)
    assert world.sleeps == 50
    assert world.looks <= 21


def test_it_sleeps_without_a_core_of_its_own_and_mostly_on_a_busy_one(world):
    world.deliver(waiting.Waiter(world, 0), 0.001, 50)
    assert world.looks == 0
    world.look, began = 0.003, world.now
    world.deliver(waiting.Waiter(world, 0.005), 0.004, 500)
    assert 0 < world.looks * world.look < (world.now - began) / 15
