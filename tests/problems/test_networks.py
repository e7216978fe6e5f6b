import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

import lagrad
from lagrad import algos, problems, schedulers, specs
from lagrad.errors import BadInput


def build(spec):
    return specs.build("problem", spec, problems.BUILTIN, problems.Problem)


def trained(problem, algorithm="delayed-sgd", schedule="delay:tau=4", steps=200):
    algorithm = specs.build("algorithm", algorithm, algos.BUILTIN, algos.Algorithm)
    scheduler = specs.build("schedule", schedule, schedulers.BUILTIN, schedulers.Scheduler)
    return lagrad.run(problem, algorithm, scheduler, steps=steps, backend="inline")


@pytest.mark.parametrize(("spec", "size"), [("digits", 64 * 65 + 10 * 65), ("mlp", 669_706)])
def test_a_built_in_starts_alike_and_leaves_the_generator_alone(spec, size):
    torch.manual_seed(1)
    before, first = torch.get_rng_state(), build(spec).initial()
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert torch.equal(first, build(spec).initial())
    assert first.numel() == size


@pytest.mark.parametrize(
    ("fields", "parts", "size", "batch_size"),
    [
        ("", 1, 287, 32),
        ("helper=coreset,fraction=0.1", 1, 144, 32),
        ("batch_size=256,helper=rotated,angle=45,helper_batch_size=64", 1, 1437, 64),
        ("helper=mislabelled,p=0.5,helpers=3", 3, 479, 32),
        ("helpers=3", 3, 479, 32),
        ("shards=3", 3, 479, 32),
    ],
)
def test_fields_arrange_the_data_and_the_spec_builds_it_again(fields, parts, size, batch_size):
    problem = build(build(f"digits:{fields}").spec)
    part = problem.part(0, "h")
    assert (problem.parts, part.size, getattr(part, "target", part).batch_size) == (parts, size, batch_size)
    assert ("helpers" in problem.offers) == ("shards" not in fields)


def test_hosts_can_tell_that_their_helpers_differ():
    fields = ["helper=rotated", "helper=rotated,angle=45", "helpers=3", "helpers=3,alpha=1", "shards=3"]
    assert len({str(build(f"digits:{text}").identity()) for text in fields}) == len(fields)


def test_defaults_name_real_algorithms_and_their_fields():
    named = {specs.name_of(algorithm): algorithm for algorithm in algos.BUILTIN}
    for name, settings in problems.digits().defaults.items():
        assert settings.keys() <= {field.name for field in dataclasses.fields(named[name])}


@pytest.mark.parametrize(
    ("spec", "algorithm", "schedule", "steps"),
    [
        ("digits", "delayed-sgd", "delay:tau=8", 1000),
        ("digits", "wait-and-collect", "delay:tau=2", 400),
        ("digits:shards=3,alpha=1", "local-sgd", "intermittent:machines=3,k=4", 40),
        ("digits", "auxmom", "helpers:k=8", 150),
        ("digits:helper=rotated", "auxmom-v0", "helpers:k=4", 200),
    ],
)
def test_digits_learns_with_no_settings(spec, algorithm, schedule, steps):
    assert trained(build(spec), algorithm, schedule, steps).summary["accuracy"] > 0.85


@pytest.mark.parametrize("suffix", ["csv", "svm", "npz"])
def test_a_classifier_learns_a_file_and_takes_its_raw_numbers(tmp_path, suffix):
    x = np.random.default_rng(0).choice([-1, 1], (100, 2)) * [1000, 0.001]
    y, file = np.where(x[:, 1] > 0, 7, 3), tmp_path / f"data.{suffix}"
    if suffix == "npz":
        np.savez(file, x=x, y=y)
    else:
        header, row = ("y,a,b\n", "{},{},{}\n") if suffix == "csv" else ("", "{} 1:{} 2:{}\n")
        file.write_text(header + "".join(map(row.format, y, *x.T)))
    result = trained(problems.classifier(str(file), label="y" if suffix == "csv" else None), steps=60)
    assert result.summary["accuracy"] == 1
    assert result.model(torch.tensor([[1000, -0.001], [1000, 0.001]])).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(("start", "unit"), [(1.7e9, 1), (1.7e12, 1), (0, 1e40), (0, 1e-50)])
@pytest.mark.parametrize("suffix", ["csv", "svm"])
def test_a_feature_that_float32_cannot_hold_is_kept(tmp_path, suffix, start, unit):
    ticks, file = np.resize([-30, -20, 20, 30], 100), tmp_path / f"data.{suffix}"
    row = "{},{:.17e}\n" if suffix == "csv" else "{} 1:{:.17e}\n"
    file.write_text("".join(map(row.format, (ticks > 0).astype(int), start + unit * ticks)))
    result = trained(build(f"classifier:data={file}" + ",label=0" * (suffix == "csv")), steps=40)
    assert result.summary["accuracy"] == 1
    raw = torch.tensor([[start - 25 * unit], [start + 25 * unit]], dtype=torch.float64)
    assert result.model(raw).argmax(1).tolist() == [0, 1]


def test_a_constant_feature_is_not_made_of_rounding_errors(tmp_path):
    (file := tmp_path / "a.csv").write_text("y,same,x\n" + "0,0.1,-1\n1,0.1,1\n" * 500)
    scaling = problems.classifier(str(file), "y").model[0]
    assert scaling(torch.tensor([[0.2, 1]]))[0, 0] == 0
    assert scaling.centre.dtype == torch.float32


@pytest.mark.parametrize("name", ["classifier", "logistic"])
def test_a_spec_takes_positions_and_names_that_look_like_numbers(tmp_path, name):
    (file := tmp_path / "a.csv").write_text("id,x,4.0\n" + "".join(f"n{i},{i},{i % 2}\n" for i in range(9)))
    fields = ["label=-1,ignore=[0]", "label=4.0,ignore=[id]"]
    first, second = (build(build(f"{name}:data={file},header=true,{text}").spec) for text in fields)
    assert first.identity() == second.identity()


def test_cifar10_reads_channels_and_keeps_the_files_split(tmp_path, monkeypatch):
    images = np.zeros((3, 32, 32, 3), np.uint8)
    images[:, 0, 1, 2] = 255
    (tmp_path / "cifar10").mkdir()
    np.savez(tmp_path / "cifar10/a.npz", x_train=images[:2], y_train=[0, 1], x_test=images[2:], y_test=[1])
    monkeypatch.setenv("LAGRAD_DATA", str(tmp_path))
    problem = problems.cifar10()
    image, _ = problem.test[0]
    assert (image.min(), image[2, 0, 1], problem.size) == (-1, 1, 2)
    assert problem.evaluate(problem.initial())["loss"] == pytest.approx(np.log(2), abs=0.1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("digits:angle=45", "angle needs helper=rotated"),
        ("digits:alpha=1", "alpha needs shards=N or helpers=N"),
        ("digits:shards=2,helper=rotated", "cannot be combined"),
        ("digits:helper=rotate", "did you mean 'rotated'"),
        ("digits:helpers=0", "at least 1"),
        ("classifier:data=absent.csv", "no such file"),
        ("classifier:data={file},label=same", "needs two classes"),
        ("classifier:data={file},label=price", "30 different labels in 30 rows"),
        ("cifar10", "needs data=FILE"),
    ],
)
def test_bad_input(spec, message, tmp_path, monkeypatch):
    monkeypatch.delenv("LAGRAD_DATA", raising=False)
    (file := tmp_path / "a.csv").write_text("same,price\n" + "".join(f"1,{i}.5\n" for i in range(30)))
    with pytest.raises(BadInput, match=message):
        build(spec.format(file=file))


def test_importing_and_training_load_nothing_heavy():
    code = (
        "import sys, torch; from lagrad import problems; p = problems.mlp(); x = p.initial()\n"
        "p.replica(x.device).gradient(x, problems.Sample(0, 0), x.clone()); p.identity()\n"
        "print([m for m in ('sklearn', 'scipy', 'pandas', 'pooch', 'torch._dynamo') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
