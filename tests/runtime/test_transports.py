"""One contract for every transport that can hold a barrier, and the wire under them."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lagrad
from lagrad.algos import Algorithm, Result, Task
from lagrad.runtime.messages import Ping
from lagrad.runtime.wire import FRAME_BYTES, Channel
from lagrad.schedulers import Delay, Intermittent
from lagrad.workers.pool import Pool
from tests.support import noisy


@dataclass(frozen=True)
class Census(Algorithm):
    def ask(self, state, slot):
        return None if slot.machine == 3 else Task(x=state.x, number=slot.machine + slot.step)

    def work(self, oracle, task):
        oracle.memory.visits = getattr(oracle.memory, "visits", 0) + 1
        whole = torch.tensor([2**40 + task.number])
        some = (
            {"some": torch.ones(3).double() * task.number} if task.slot.machine and task.slot.step % 2 else {}
        )
        return Result(
            mean=task.x + task.number,
            last=whole,
            visits=oracle.memory.visits,
            weight=task.slot.machine + 1,
            **some,
        )

    def tell(self, state, result):
        step = result.slot.step
        assert (result.weight, result.tasks, result.visits) == (6, 3, step + 1)
        assert result.last.item() == 2**40 + 2 + step
        torch.testing.assert_close(result.mean, state.x + step + (1 * 2 + 2 * 3) / 6)
        if step % 2:
            torch.testing.assert_close(result.some, torch.full((3,), step + (1 * 2 + 2 * 3) / 5).double())
        else:
            assert not hasattr(result, "some")
        state.x += 1


@pytest.mark.parametrize("backend", ["inline", "process", "gloo"])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_barrier_gives_the_weighted_mean_of_each_name(backend, workers):
    result = lagrad.run(noisy(), Census(), Intermittent(4, k=2), steps=4, backend=backend, workers=workers)
    assert result.x[0] == 4
    assert (result.summary["size"], result.summary["depth"]) == (32, 8)


def channels(shared):
    ours, theirs = Channel(Pool()), Channel(Pool())
    if shared:
        ours.accept(theirs.offer())
        theirs.accept(ours.offer())
    assert ours.shares == theirs.shares == shared
    return ours, theirs


@given(
    st.booleans(),
    st.sampled_from(
        [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex128]
    ),
    st.lists(st.integers(0, 5), max_size=3) | st.just([FRAME_BYTES // 4 + 1]),
)
def test_any_tensor_crosses_the_wire_whole_and_aligned(shared, dtype, shape):
    ours, theirs = channels(shared)
    tensor = (
        (torch.rand(shape) * 3).floor().to(dtype).permute(*reversed(range(len(shape))) or [()])
        if shape
        else torch.ones((), dtype=dtype)
    )
    received = theirs.unpack(ours.pack(Ping(), {"t": tensor}))[1]["t"]
    assert (received.dtype, received.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(received, tensor)
    assert received.data_ptr() % 64 == 0


def test_a_lent_block_is_used_again_only_after_the_peers_last_view_has_died():
    ours, theirs = channels(shared=True)

    def lend(value):
        view = theirs.unpack(ours.pack(Ping(), {"t": torch.full((100,), value)}))[1]["t"][50:]
        ours.unpack(theirs.pack(Ping(), {}))
        return view

    kept = lend(-1.0)
    addresses = {lend(float(value)).data_ptr() for value in range(50)}
    assert (kept == -1).all()
    assert len(addresses) <= 2


def test_a_borrowed_tensor_goes_back_without_a_copy_and_stays_whole_while_either_side_has_it():
    ours, theirs = channels(shared=True)

    def round_trip(value):
        borrowed = ours.unpack(theirs.pack(Ping(), {"t": torch.full((100,), value)}))[1]["t"]
        back = theirs.unpack(ours.pack(Ping(), {"t": borrowed.neg_()}))[1]["t"]
        borrowed[0] = 0.5
        return back

    kept = round_trip(-1.0)
    addresses = {round_trip(float(value)).data_ptr() for value in range(50)}
    assert kept.tolist() == [0.5] + [1.0] * 99
    assert len(addresses) <= 2


def test_headers_larger_than_a_pipe_cross_it_whole_in_both_directions():
    @dataclass(frozen=True)
    class Wordy(Algorithm):
        def ask(self, state, slot):
            return Task(words=str(slot.step) * 300_000)

        def work(self, oracle, task):
            return Result(words=task.words * 2)

        def tell(self, state, result):
            state.x += result.words == str(result.slot.step) * 600_000

    assert lagrad.run(noisy(), Wordy(), Delay(6), steps=12, workers=2).x[0] == 12
