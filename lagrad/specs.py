"""Specs: objects as text, such as `delay:tau=8` or `my_file.py:make_problem:width=64`."""

import dataclasses
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, get_type_hints
from urllib.parse import quote, unquote

import msgspec

from lagrad.errors import BadInput, cause_of, shortened, unknown, without_numpy

T = TypeVar("T")
P = ParamSpec("P")
Maker = Callable[..., Any]

_FILE_SPEC = re.compile(r"(?P<file>[^=]+?\.py)(?::(?P<name>\w*)[:,]?(?P<fields>.*))?", re.DOTALL)
_FIELD = re.compile(r'(?:=\s*"[^"]*"|\[[^\]]*\]|\([^)]*\)|[^,])+')  # commas may stand in quotes or brackets
_PATH_FIELD = re.compile(r'(?<=[:,])(data|file)=(?:"([^"]*)"|([^,]*))')
_USER_MODULE = "_lagrad_user_"
_MAX_NESTING = 32


def name_of(maker: Maker) -> str:
    """The name of a class or function in specs: its own `spec_name`, or its name in kebab case."""
    kebab = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", maker.__name__).lower()
    return str(vars(maker).get("spec_name", kebab))


def build(kind: str, spec: str, choices: Iterable[Maker], base: type[T]) -> T:
    """The object that `spec` names: one of `choices`, or something in the user's own file."""
    spec = spec.strip()
    if match := _FILE_SPEC.fullmatch(spec):
        maker, fields = _from_file(Path(match["file"]), match["name"] or ""), match["fields"] or ""
    else:
        name, _, fields = spec.partition(":")
        maker = _choose(kind, name, choices)
    made = maker
    if callable(maker) and not isinstance(maker, base):
        arguments = _arguments(maker, fields)
        try:
            made = maker(**arguments)
        except Exception as error:
            if isinstance(error, BadInput) or not match:
                raise
            raise BadInput(f"{spec} failed: {cause_of(error)}") from error
    elif fields:
        raise BadInput(f"{spec!r} names an object, which takes no fields: name its class or a function")
    if not isinstance(made, base):
        raise BadInput(f"{spec!r} gives a {type(made).__name__}, where a {base.__name__} is needed")
    return made


def with_fields(spec: str, fields: Mapping[str, object]) -> str:
    """`spec` with more fields, which override its own.

    >>> with_fields("intermittent:machines=2", {"k": [4, 8]})
    'intermittent:machines=2,k=[4,8]'
    """
    if not fields:
        return spec
    text = ",".join(f"{name}={_text(value)}" for name, value in fields.items())
    return f"{spec}{',' if '=' in spec else ':'}{text}"


def as_call(name: str, fields: Mapping[str, object]) -> str:
    """The text of a field's value that has fields of its own, as in `optimizer=sgd(momentum=0.9)`."""
    text = ",".join(f"{field}={_text(value)}" for field, value in fields.items())
    return f"{name}({text})" if fields else name


def parse_fields(text: str) -> dict[str, Any]:
    """The fields between the brackets of such a value.

    >>> parse_fields("betas=[0.9,0.95],amsgrad=true")
    {'betas': [0.9, 0.95], 'amsgrad': True}
    """
    pairs = (field.partition("=") for field in filter(str.strip, _FIELD.findall(text)))
    return {name.strip().replace("-", "_"): _literal(value.strip()) for name, _, value in pairs}


def describe(thing: Any, *, file: bool = True) -> str:
    """The spec of a dataclass instance. It builds an equal one if the fields are plain values."""
    maker = type(thing)
    name = name_of(maker)
    if file and maker.__module__.startswith(_USER_MODULE):
        name = f"{unquote(maker.__module__.removeprefix(_USER_MODULE))}:{maker.__name__}"
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    changed = {f.name: getattr(thing, f.name) for f in fields if getattr(thing, f.name) != f.default}
    return with_fields(name, changed | _own_arguments(thing))


def absolute(spec: str) -> str:
    """`spec` with the files that it names as paths that hold from any directory."""

    def resolved(field: re.Match[str]) -> str:
        path = Path((field[2] or field[3] or "").strip()).expanduser()
        return f"{field[1]}={_text(path.resolve())}" if path.name and path.exists() else field[0]

    spec = _PATH_FIELD.sub(resolved, spec)
    match = _FILE_SPEC.fullmatch(spec)
    return f"{Path(match['file']).expanduser().resolve()}{spec[match.end('file') :]}" if match else spec


def remembered(maker: Callable[P, T]) -> Callable[P, T]:
    """Make a builder leave its spec on what it returns, so that a run folder can build it again."""

    @functools.wraps(maker)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = inspect.signature(maker).bind(*args, **kwargs).arguments
        given = {name: without_numpy(value) for name, value in bound.items()}
        made = maker(**given)  # type: ignore[call-arg]
        vars(made)["spec"] = absolute(with_fields(name_of(make), given))
        return made

    return make


def _constructor_of(maker: type) -> type:
    return next(cls for cls in maker.__mro__ if "__init__" in vars(cls))


def _own_arguments(thing: Any) -> dict[str, Any]:
    """What a hand-written `__init__` was given. Left out, a resumed run would silently take its defaults."""
    maker = _constructor_of(type(thing))
    if maker is object or "__dataclass_fields__" in vars(maker):
        return {}
    parameters = inspect.signature(maker).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for name in names:
        if not hasattr(thing, name):
            raise BadInput(f"{maker.__name__} must keep {name} as self.{name}, so that a run can record it")
    return {name: getattr(thing, name) for name in names}


def _text(value: object, depth: int = 0) -> str:
    if isinstance(value, list | tuple):
        if depth == _MAX_NESTING:
            raise BadInput(f"a field holds lists nested over {_MAX_NESTING} deep: give plain values")
        return f"[{','.join(_text(item, depth + 1) for item in value)}]"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, str | Path) and re.search(r"[,\[(]", str(value)):
        return f'"{value}"'
    # A function's repr holds its address, which differs from host to host.
    return str(getattr(value, "__qualname__", value))


def _choose(kind: str, name: str, choices: Iterable[Maker]) -> Maker:
    named = {name_of(choice): choice for choice in choices}
    for known, maker in named.items():
        if known.replace("-", "") == re.sub(r"[-_ ]", "", name).lower():
            return maker
    raise unknown(kind, name, named)


def _arguments(maker: Maker, fields: str) -> dict[str, Any]:
    parameters = inspect.signature(maker).parameters
    target = inspect.unwrap(maker)
    plain_class = inspect.isclass(target) and "__dataclass_fields__" not in vars(_constructor_of(target))
    hints = get_type_hints(target.__init__ if plain_class else target)
    arguments = {}
    for field in filter(str.strip, _FIELD.findall(fields)):
        name, equals, text = (part.strip() for part in field.partition("="))
        name = name.replace("-", "_")
        if name not in parameters:
            raise unknown(f"field of {name_of(maker)}", name, parameters)
        if not equals or not text:
            raise BadInput(f"{name_of(maker)}: write {name}=VALUE")
        try:
            arguments[name] = _convert(text, hints.get(name, Any))
        except msgspec.ValidationError as error:
            raise BadInput(f"{name_of(maker)}: cannot use {name}={shortened(text)}: {error}") from None
    for name, parameter in parameters.items():
        optional = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not optional and name not in arguments:
            raise BadInput(f"{name_of(maker)} needs {name}, as in {name_of(maker)}:{name}=VALUE")
    return arguments


def _convert(text: str, hint: Any) -> Any:
    literal = _literal(text)
    try:
        for value in (literal, text):  # the second suits a text field whose value looks like a number
            with suppress(msgspec.ValidationError):
                return msgspec.convert(value, hint)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(literal, hint, strict=False)
        return msgspec.convert(text, hint, strict=False)
    except TypeError:
        return literal  # a type that only the object itself can check


def _literal(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [_scalar(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return _scalar(text)


def _scalar(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _from_file(file: Path, name: str) -> Any:
    file = file.expanduser().resolve()
    if not file.is_file():
        raise BadInput(f"no such file: {file}")
    module = _load(file, file.read_bytes())
    if not name:
        raise BadInput(f"say what to take from {file.name}, as in {file.name}:NAME")
    if not hasattr(module, name):
        raise unknown(f"name in {file.name}", name, [key for key in vars(module) if key[0] != "_"])
    return getattr(module, name)


@functools.cache
def _load(file: Path, source: bytes) -> ModuleType:
    import cloudpickle

    # The name holds the path, so that a class still knows its file in a process that never loaded it.
    name = _USER_MODULE + quote(str(file)).replace(".", "%2E")
    module_spec = importlib.util.spec_from_file_location(name, file)
    assert module_spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that it can import its neighbours
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot load {file.name}: {cause_of(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it under this name
    return module
