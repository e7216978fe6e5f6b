"""Update rules. Tensors only: no I/O, no clock, no processes."""

from lagrad.algos.accelerated import AcceleratedSGD, SmoothedSGD, WaitAndCollect
from lagrad.algos.asynchronous import DelayAdaptiveSGD, RennalaSGD, RingmasterASGD
from lagrad.algos.auxiliary import AuxMOM, AuxMOMV0, AuxMVR
from lagrad.algos.averaged import AveragedSGD
from lagrad.algos.base import Algorithm, Oracle, Result, Setting, State, Task
from lagrad.algos.helped import FineTuning, Naive
from lagrad.algos.local import DiLoCo, FedBuff, LocalMethod, LocalSGD
from lagrad.algos.one_machine import OneMachineAcceleratedSGD, OneMachineSGD
from lagrad.algos.optimizers import Optimizer
from lagrad.algos.scaffold import Scaffold
from lagrad.algos.sgd import DelayedSGD, MinibatchSGD
from lagrad.algos.svrg import SVRG

BUILTIN = (
    DelayedSGD,
    MinibatchSGD,
    AveragedSGD,
    AcceleratedSGD,
    WaitAndCollect,
    SmoothedSGD,
    OneMachineSGD,
    OneMachineAcceleratedSGD,
    SVRG,
    DelayAdaptiveSGD,
    RennalaSGD,
    RingmasterASGD,
    LocalSGD,
    DiLoCo,
    FedBuff,
    Scaffold,
    Naive,
    FineTuning,
    AuxMOM,
    AuxMOMV0,
    AuxMVR,
)

__all__ = [
    "SVRG",
    "AcceleratedSGD",
    "Algorithm",
    "AuxMOM",
    "AuxMOMV0",
    "AuxMVR",
    "AveragedSGD",
    "DelayAdaptiveSGD",
    "DelayedSGD",
    "DiLoCo",
    "FedBuff",
    "FineTuning",
    "LocalMethod",
    "LocalSGD",
    "MinibatchSGD",
    "Naive",
    "OneMachineAcceleratedSGD",
    "OneMachineSGD",
    "Optimizer",
    "Oracle",
    "RennalaSGD",
    "Result",
    "RingmasterASGD",
    "Scaffold",
    "Setting",
    "SmoothedSGD",
    "State",
    "Task",
    "WaitAndCollect",
]
