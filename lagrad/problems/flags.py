"""torch's process-wide and thread-wide settings that change what a call computes."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

_C: Any = torch._C
# Each has a getter `_get_NAME` and a setter `_set_NAME`. The first three are the older form of `_PRECISIONS`.
_SWITCHES = (
    *("cublas_allow_tf32", "float32_matmul_precision", "cudnn_allow_tf32"),
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled", "mkldnn_deterministic"),
    *(
        "nnpack_enabled",
        "qengine",
        "cpu_allow_fp16_reduced_precision_reduction",
        "cublas_allow_fp16_accumulation",
    ),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
    "math_sdp_allow_fp16_bf16_reduction",
)
_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")


def _switches() -> dict[str, Any]:
    found = {}
    for name in _SWITCHES:
        # torch refuses to read the older form of a precision that was set in the newer one.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            found[name] = getattr(_C, f"_get_{name}")()
    return found


def _precisions() -> list[str]:
    return [_C._get_fp32_precision_getter(*key) for key in _PRECISIONS]


def _attention() -> list[bool]:
    return [getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION]


def _autocast() -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
    }


@dataclass(frozen=True)
class TorchFlags:
    """The settings in force where it is made, to be repeated in workers and in the evaluation's thread."""

    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    warn_only: bool = field(default_factory=torch.is_deterministic_algorithms_warn_only_enabled)
    switches: dict[str, Any] = field(default_factory=_switches)
    precisions: list[str] = field(default_factory=_precisions)
    attention: list[bool] = field(default_factory=_attention)
    autocast: dict[str, torch.dtype] = field(default_factory=_autocast)

    def apply(self) -> None:
        """Set those that differ. Setting all would mix the older and newer forms, which torch refuses."""
        torch.set_default_dtype(self.dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        for name, value in self.switches.items():
            if _switches().get(name) != value:
                getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else [value]))
        for key, precision in zip(_PRECISIONS, self.precisions, strict=True):
            if _C._get_fp32_precision_getter(*key) != precision:
                _C._set_fp32_precision_setter(*key, precision)
        for kernel, enabled in zip(_ATTENTION, self.attention, strict=True):
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(enabled)
        self.apply_to_thread()

    def apply_to_thread(self) -> None:
        """Set those that each thread has for itself."""
        for kind, dtype in self.autocast.items():
            torch.set_autocast_enabled(kind, True)
            torch.set_autocast_dtype(kind, dtype)
