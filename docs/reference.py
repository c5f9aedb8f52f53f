"""Writes reference.md from the docstrings, in the order of the table in api.md."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xkern
import xkern.jax
import xkern.torch

PAGE = Path(__file__).with_name("reference.md")
_OWNERS = {"PyTorch": xkern.torch, "JAX": xkern.jax, "xkern": xkern}
_TOP = """# Reference

`make docs` writes this page from the docstrings, so `help()` shows the same. A section explains each argument once,
where it first appears. [Some rules](api.md#rules-for-every-function) hold for every function."""


def text() -> str:
    parts, table = [_TOP], PAGE.with_name("api.md").read_text().partition("\n## ")[0]
    for purpose, names in re.findall(r"^\| (.+) \| (.*`.+) \|$", table, re.M):
        parts.append("## To " + re.sub(r"\[(.+)\]\(.+\)", r"\1", purpose))
        said = set[str]()
        for name in re.findall(r"`(?:xkern\.)?(\w+)`", names):
            parts += _entry(name, said)
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name: str, said: set[str]) -> Iterator[str]:
    versions = {label: getattr(owner, name) for label, owner in _OWNERS.items() if name in owner.__all__}
    calls = {_call(name, x): label for label, x in versions.items()}
    lines = calls if len(calls) == 1 else [f"{call}  # {label}" for call, label in calls.items()]
    yield f"### {name}"
    yield "\n".join(["```text", *(textwrap.fill(x, 110, subsequent_indent="    ") for x in lines), "```"])
    paragraphs, arguments, methods = [], [], []
    for version in versions.values():
        members = vars(version) if inspect.isclass(version) else {}
        for documented in (version, members.get("__init__")):
            prose, _, listed = _docstring(documented).partition("Args:\n")
            paragraphs += prose.strip().split("\n\n")
            arguments += [f"- `{x}`: {y}" for x, y in re.findall(r"(\w+): (.+)", listed.replace("\n        ", " "))]
        for method in (getattr(version, x) for x in members if not x.startswith("_")):
            if prose := " ".join(_docstring(method).partition("Args:\n")[0].split()):
                methods.append(f"- `.{_call(method.__name__, method)}`: {prose}")
    for parts, separator in ((paragraphs, "\n\n"), (arguments, "\n"), (methods, "\n")):
        yield separator.join(x for x in dict.fromkeys(parts) if x and x not in said)
        said.update(parts)


def _call(name: str, function: Any) -> str:
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return re.sub(r"<class '(.+?)'>", r"\1", f"{name}{inspect.Signature([x for x in parameters if x.name != 'self'])}")


def _docstring(documented: Any) -> str:
    return inspect.cleandoc(documented.__doc__ or "") if documented else ""


if __name__ == "__main__":
    PAGE.write_text(text())
