"""An algorithm of your own: asynchronous SGD that corrects each gradient for how far the model has moved.

lagrad run --problem digits --algo examples/own_algorithm.py:CompensatedSGD:lr=0.05 \
           --schedule async:machines=4 --steps 2000
"""

from dataclasses import dataclass

from lagrad.algos import Algorithm, Result, State, Task
from lagrad.schedulers import Async, Delay, Slot


@dataclass(frozen=True)
class CompensatedSGD(Algorithm):
    """x = x - lr * (g + lam * g * g * (x - x_read)), where g * g stands in for the Hessian's diagonal."""

    lr: float
    lam: float = 1.0

    schedules = (Async, Delay)

    def start(self, state: State) -> None:
        state.read = {}  # the point that each machine is working on

    def ask(self, state: State, slot: Slot) -> Task:
        state.read[slot.machine] = state.x.clone()
        return Task(x=state.x)  # the default `work` returns the gradient there

    def tell(self, state: State, result: Result) -> None:
        moved = state.x - state.read.pop(result.machine)
        state.x -= self.lr * (result.grad + self.lam * result.grad**2 * moved)
        state.setting.project(state.x)  # on the problem's ball, if it has one
