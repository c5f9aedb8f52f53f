"""Chooses the one backend that computes all blocks of a pass."""

from xkern import backends
from xkern.attention.backends import REGISTRY, VARIANTS
from xkern.attention.block import Backend, Problem
from xkern.attention.spec import Spec
from xkern.framework import Framework


def offered(fw: Framework) -> tuple[str, ...]:
    return tuple([name for name, kind in REGISTRY.items() if not kind.framework_kernel or name in fw.vendor_kernels])


def helpers(fw: Framework, spec: Spec) -> str:
    """The backend of the copies and sums that come before attention's own is chosen."""
    name = backends.requested(spec.backend, offered(fw))
    return name if name == "auto" else REGISTRY[name].helpers


def refuse_early(fw: Framework, problem: Problem) -> None:
    """Raises what `select` would for a named backend, as far as a problem without its blocks shows."""
    name = backends.requested(problem.spec.backend, offered(fw))
    if name != "auto" and (reason := _obstacle(fw, problem, REGISTRY[name])):
        raise backends.refusal(name, reason)


def select(fw: Framework, problem: Problem) -> Backend:
    """`"auto"` passes over the context's unwanted backends, and those that the framework has switched off."""
    names = offered(fw)
    name = backends.requested(problem.spec.backend, names)
    if name == "auto":
        name = _best(fw, problem, names)
    else:
        refuse_early(fw, problem)
    backends.log_choice(name)
    return _kind(name, problem)(fw, problem)


def _kind(name: str, problem: Problem) -> type[Backend]:
    return next((kind for kind in VARIANTS if kind.name == name and kind.suits(problem)), REGISTRY[name])


def _best(fw: Framework, problem: Problem, names: tuple[str, ...]) -> str:
    ranked = [(merit, name) for name in names if (merit := _kind(name, problem).merit(problem)) is not None]
    for _, name in sorted(ranked, reverse=True):
        kind = REGISTRY[name]
        if kind.framework_kernel and (name in problem.context.unwanted or name in fw.switched_off()):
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
