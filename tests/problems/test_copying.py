"""A problem is copied whole, for this process and for workers, and the caller's objects stay as they were."""

import gc
import importlib
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import lagrad
from lagrad import problems
from lagrad.launch import pickling
from tests.problems.awkward import OPTIMIZERS, plain_loop, tensors
from tests.support import shell

BACKENDS = ["inline", "process"]
DATA = torch.linspace(-3, 3, 96).sin().view(32, 3), torch.arange(32) % 2


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def trained(problem, **options):
    return lagrad.run(problem, "delayed-sgd:lr=0.1", "path", steps=5, **options)


def assert_as_a_plain_loop(problem, **options):
    """lagrad goes first, so that the plain loop also shows any change to the caller's objects."""
    found = tensors(trained(problem, **options).model)
    torch.testing.assert_close(found, tensors(plain_loop(problem, OPTIMIZERS["sgd"], 5)))


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        del sys.modules[name]


LIBRARY = """
import threading
import torch
import torch.nn.functional as F
import knobs

LOCK, ABSENT, DECAY, model = threading.Lock(), object(), 0.0, None

class Loss(torch.nn.Module):
    scale = 1.0

    def forward(self, output, target, extra=ABSENT):
        from knobs import SHIFT
        assert extra is ABSENT
        with LOCK:
            fit = F.cross_entropy(output + SHIFT * output.square(), target, label_smoothing=knobs.SMOOTHING)
        return self.scale * fit + DECAY * model.weight.square().sum()
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_was_set_in_the_users_modules_at_run_time_counts(backend, imported):
    knobs, library = imported("knobs", "SMOOTHING = SHIFT = 0.0"), imported("own_library", LIBRARY)
    knobs.SMOOTHING, knobs.SHIFT, library.DECAY, library.Loss.scale, library.model = (
        0.4,
        0.3,
        0.5,
        2.0,
        linear(),
    )
    method, members = library.Loss.forward, dict(vars(library.Loss))
    assert_as_a_plain_loop(problems.Supervised(library.model, library.Loss(), DATA, 8), backend=backend)
    assert library.Loss.forward is method
    assert dict(vars(library.Loss)).items() >= members.items()


@pytest.mark.parametrize("use", ["", "import noise; "])
def test_a_generator_of_an_imported_module_follows_the_seed_and_stays_the_callers(use, imported):
    noise = imported("noise", "import numpy\nrng = numpy.random.default_rng(3)")
    user = imported("noise_user", f"import noise\ndef grad(x, _):\n    {use}return x + noise.rng.normal()")
    runs = [{"backend": "inline"}, {"workers": 2}, {"backend": "inline", "seed": 1}]
    problem = problems.Function([0.0], grad=user.grad)
    inline, process, other = (
        lagrad.run(problem, "delayed-sgd:lr=0.1", "delay:tau=2", steps=9, **o).x.item() for o in runs
    )
    assert inline == process != other
    assert noise.rng.normal() == np.random.default_rng(3).normal()


SCRIPT = """
import enum, functools, numpy, torch, torch.nn.functional as F, lagrad
from torch import nn

class Config:
    def __init__(self):
        self._values = {"bound": 1.5}

    def __getattr__(self, name):
        return self._values[name]

class Kind(enum.Enum):
    SCALED = 1

    def apply(self, x):
        return x * SCALE

@functools.lru_cache
def ramp(size):
    return torch.arange(float(size)) + numpy.ones(2).mean()

class Registered(nn.Linear):
    def __init_subclass__(cls):
        KINDS.append(cls)

KINDS, CONFIG = [], Config()

class Net(Registered):
    @functools.cached_property
    def shift(self):
        return ramp(2) / SCALE

    def forward(self, x):
        return super(Net, self).forward(Kind.SCALED.apply(x).clamp(-1.0, CONFIG.bound) + self.shift)

def loss(output, target):
    return F.mse_loss(output, target) + model.weight.abs().sum()

SCALE, model, x = torch.tensor([1.0, 2.0]), Net(2, 1), torch.randn(8, 2)
problem, forward = lagrad.problems.Supervised(model, loss, (x, x[:, :1]), 8), Net.forward
pieces = problem, "delayed-sgd:lr=0.1", "path"
results = [lagrad.run(*pieces, steps=1, backend=backend) for backend in ("inline", "process")]
loss(model(x), x[:, :1]).backward()
for result in results:
    torch.testing.assert_close(result.model.weight, model.weight - 0.1 * model.weight.grad)
    assert type(result.model) is Net and Net.forward is forward and KINDS == [Net]
"""


def test_a_script_whose_classes_and_functions_use_its_globals(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = shell(sys.executable, tmp_path / "train.py")
    assert done.returncode == 0, done.stderr


def test_a_module_with_over_a_thousand_parameters_of_its_own():
    model = linear()
    model.many = nn.ParameterList(torch.ones(()) for _ in range(1001))
    listed = list(model.parameters())

    def loss(output, target):
        return F.cross_entropy(output, target) + listed[-1].square()

    assert_as_a_plain_loop(problems.Supervised(model, loss, DATA, 8), backend="inline")


def test_a_large_tensor_that_forward_fills_stays_out_of_the_callers_model():
    def keep(model, inputs, output):
        model.bank[: len(output)] = output.detach()

    model = linear()
    model.bank = torch.zeros(200_000, 2)
    model.register_forward_hook(keep)
    trained(problems.Supervised(model, F.cross_entropy, DATA, 8), backend="inline")
    assert not model.bank.any()


def test_a_copy_that_dies_does_not_delete_the_callers_file(tmp_path):
    class Temporary(Lazy):
        def __del__(self):
            self.path.unlink(missing_ok=True)

    DATA[0].numpy().tofile(tmp_path / "rows")
    problem = problems.Supervised(linear(), F.cross_entropy, Temporary(tmp_path / "rows"), 8)
    trained(problem, backend="inline")
    gc.collect()
    assert (tmp_path / "rows").exists()


def test_the_trained_model_is_the_users_to_keep():
    model = linear()
    model.notes, model.twice = [], lambda h: 2 * model(h)
    found = trained(problems.Supervised(model, F.cross_entropy, DATA), backend="inline").model
    found.register_forward_hook(lambda module, inputs, output: module.notes.append(1))
    torch.testing.assert_close(found.twice(DATA[0]), 2 * F.linear(DATA[0], found.weight, found.bias))
    assert (found.notes, model.notes, len(model._forward_hooks)) == ([1], [], 0)


def test_a_list_that_a_closure_fills_inline_holds_the_runs_calls_and_not_the_probes():
    points = []
    problem = problems.Function([1.0], grad=lambda x, rng: points.append(x.item()) or x.clone())
    lagrad.run(problem, "delayed-sgd:lr=0.5", "path", steps=20, backend="inline")
    assert points == [0.5**step for step in range(20)]


class Lazy:
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return len(DATA[0])

    def __getitem__(self, row):
        self.file = self.file or self.path.open("rb")
        self.file.seek(12 * row)
        return torch.tensor(np.frombuffer(self.file.read(12), np.float32)), DATA[1][row]


def test_a_data_set_that_opens_its_file_lazily_can_run_again_and_again(tmp_path):
    DATA[0].numpy().tofile(tmp_path / "rows")
    problem = problems.Supervised(linear(), F.cross_entropy, Lazy(tmp_path / "rows"), 8)
    trained(problem, backend="inline", out=tmp_path / "first")
    assert problem.train.file is None
    assert_as_a_plain_loop(problem, out=tmp_path / "second")


def test_what_cannot_reach_a_worker_is_named_and_runs_inline():
    model = linear()
    model.guard = threading.Lock()
    problem = problems.Supervised(model, F.cross_entropy, DATA, 8)
    with pytest.raises(lagrad.BadInput, match=r"problem\.model\.guard cannot be sent"):
        trained(problem)
    assert_as_a_plain_loop(problem, backend="inline")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["array", "view", "tensor", "saved tensor", "changed"])
def test_a_mapped_file_is_mapped_again_and_not_copied(form, tmp_path):
    values = np.arange(2**21, dtype=np.float32).reshape(-1, 8)
    np.save(tmp_path / "rows.npy", values)
    torch.save(torch.tensor(values), tmp_path / "rows.pt")
    mapped = np.load(tmp_path / "rows.npy", "c" if form == "changed" else "r")
    if form == "changed":
        mapped[5] = -1
    forms = {"view": mapped[::-2, 1:], "tensor": torch.from_numpy(mapped)}
    data = torch.load(tmp_path / "rows.pt", mmap=True) if form == "saved tensor" else forms.get(form, mapped)
    sent = pickling.dumps(data)
    assert (len(sent) < 10_000) == (form != "changed")
    assert np.array_equal(pickling.loads(sent), data)


def test_a_run_takes_no_memory_for_mapped_data(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2**22, 3))
    problem = problems.Supervised(linear(), lambda model, batch: model(batch[0]).sum(), Rows(rows))
    trained(problem, backend="inline")
    tracemalloc.start()
    trained(problem, out=tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 100

    def __getitem__(self, row):
        return (torch.tensor(self.rows[row]),)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sparse_buffer_and_a_class_that_names_a_backend_train(backend):
    class Graph(nn.Linear):
        def forward(self, x):
            return super().forward((self.edges @ x.T).T) * torch.backends.cudnn.enabled

    model = Graph(3, 2)
    model.register_buffer("edges", torch.eye(3).roll(1, 0).to_sparse())
    assert_as_a_plain_loop(problems.Supervised(model, F.cross_entropy, DATA, 8), backend=backend)


def test_a_compiled_model_trains_and_is_saved_under_its_plain_names(tmp_path):
    model = nn.Sequential(torch.compile(linear(), backend="eager"))
    assert_as_a_plain_loop(
        problems.Supervised(model, F.cross_entropy, DATA, 8), backend="inline", out=tmp_path
    )
    assert sorted(load_file(tmp_path / "model.safetensors")) == ["0.bias", "0.weight"]


SETTINGS = """
import contextlib, torch, lagrad

def state():
    older = []
    for read in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        with contextlib.suppress(RuntimeError):
            older.append(read())
    backends = torch.backends
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    mkldnn = backends.mkldnn.enabled, backends.mkldnn.conv.fp32_precision
    return older, mkldnn, backends.cuda.flash_sdp_enabled(), autocast

def run():
    expected = state()
    def check(x, rng=None):
        assert state() == expected, state()
        return x.clone()
    problem = lagrad.problems.Function([1.0], grad=check, value=check)
    lagrad.run(problem, "delayed-sgd:lr=0.1", "path", steps=2, eval_every=1)

with lagrad.warm():
    torch.backends.cuda.matmul.allow_tf32 = True
    run()
    torch.set_float32_matmul_precision("medium")
    torch.backends.mkldnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    with torch.autocast("cpu", torch.float16):
        run()
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    run()
"""


def test_torchs_settings_hold_on_workers_and_in_evaluations():
    done = shell(sys.executable, "-c", SETTINGS)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_autocast_around_the_run_casts_each_steps_own_weights(backend):
    def loss(output, target):
        assert output.dtype == torch.bfloat16
        return F.cross_entropy(output.float(), target)

    problem = problems.Supervised(linear(), loss, DATA, 8)
    with torch.autocast("cpu"):
        found = trained(problem, backend=backend).model
    with torch.autocast("cpu", cache_enabled=False):
        torch.testing.assert_close(tensors(found), tensors(plain_loop(problem, OPTIMIZERS["sgd"], 5)))
