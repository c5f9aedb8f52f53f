"""Chooses the one backend that computes all blocks of a pass."""

from collections.abc import Collection

from xkern import backends
from xkern.attention.backends import REGISTRY
from xkern.attention.block import Backend, Problem
from xkern.framework import Framework


def offered(fw: Framework) -> tuple[str, ...]:
    return tuple([name for name, kind in REGISTRY.items() if not kind.framework_kernel or name in fw.vendor_kernels])


def select(fw: Framework, problem: Problem, unwanted: Collection[str] = ()) -> Backend:
    """`"auto"` passes over the `unwanted` backends, and those that the framework's own switches have turned off."""
    names = offered(fw)
    name = backends.requested(problem.spec.backend, names)
    if name == "auto":
        name = _best(fw, problem, names, unwanted)
    elif reason := _obstacle(fw, problem, REGISTRY[name]):
        raise backends.refusal(name, reason)
    backends.log_choice(name)
    return REGISTRY[name](fw, problem)


def _best(fw: Framework, problem: Problem, names: tuple[str, ...], unwanted: Collection[str]) -> str:
    ranked = [(merit, name) for name in names if (merit := REGISTRY[name].merit(problem)) is not None]
    for _, name in sorted(ranked, reverse=True):
        kind = REGISTRY[name]
        if kind.framework_kernel and (name in unwanted or name in fw.switched_off()):
            continue
        if not kind.repeats and fw.wants_determinism():
            continue
        if _obstacle(fw, problem, kind) is None and kind.is_worth_preparing(fw, problem):
            return name
    raise AssertionError("the portable backend serves every problem")


def _obstacle(fw: Framework, problem: Problem, kind: type[Backend]) -> str | None:
    if problem.spec.deterministic and not kind.repeats:
        return "its backward pass does not repeat bit for bit, which deterministic=True asks for"
    return kind.obstacle(fw, problem)
