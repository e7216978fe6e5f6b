"""Fill in the settings that an algorithm was given without."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lagrad import algos, records, specs
from lagrad.algos import Algorithm, Setting
from lagrad.errors import BadInput
from lagrad.launch import torchrun
from lagrad.launch.options import Options
from lagrad.problems import Problem


def fitted(
    algorithm: Algorithm, problem: Problem, setting: Setting, run: records.Settings | None
) -> Algorithm:
    """Defaults come from the problem, and then from the algorithm's own rules.

    A recorded `run` that goes on keeps the ones that it began with, even if today's rules give others.
    A network's defaults promise nothing about the run's length, so they also stay when it is extended.
    """
    defaults = dict(problem.defaults.get(specs.name_of(type(algorithm)), {}))
    if run and type(algorithm) in algos.BUILTIN and specs.describe(algorithm) == run.algorithm_spec:
        today = None
        with suppress(BadInput):
            today = specs.describe(fitted(algorithm, problem, replace(setting, steps=run.steps), None))
        recorded = specs.parse_fields(run.algorithm.partition(":")[2])
        if today != run.algorithm:
            return _filled(algorithm, recorded, setting)
        if problem.module is not None:
            defaults |= {name: recorded[name] for name in defaults.keys() & recorded.keys()}
    return _filled(algorithm, defaults, setting)


def resumed_run(options: Options) -> records.Settings | None:
    """The settings of the run that these options take up, if there is one."""
    if options.out is None or not (options.resume or torchrun.is_restart()):
        return None
    return (
        records.Record(options.out).settings if os.path.exists(Path(options.out, records.SETTINGS)) else None
    )


def _filled(algorithm: Algorithm, defaults: dict[str, object], setting: Setting) -> Algorithm:
    left_out = {name: value for name, value in defaults.items() if getattr(algorithm, name, ...) is None}
    values = {
        name: value(algorithm.pace(setting)) if callable(value) else value for name, value in left_out.items()
    }
    return (replace(algorithm, **values) if values else algorithm).fitted(setting)
