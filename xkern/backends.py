"""Turns a requested backend into the one that runs."""

import logging
import os
from collections.abc import Sequence

from xkern.framework import Target
from xkern.launch import signature
from xkern.validate import one_of

KERNEL_BACKENDS = ("triton", "portable")
WITH_GLUON = ("gluon", *KERNEL_BACKENDS)
ALL_BACKENDS = ("cudnn", "flash", *WITH_GLUON)
_log = logging.getLogger("xkern")


def checks_enabled() -> bool:
    """Whether the checks that make the host wait run on every call."""
    return os.environ.get("XKERN_CHECK", "0") not in ("", "0")


def check_backend(backend: str | None, offered: Sequence[str] = KERNEL_BACKENDS) -> None:
    if backend is not None:
        one_of("backend", backend, ("auto", *offered))


def requested(backend: str | None, offered: Sequence[str] = KERNEL_BACKENDS) -> str:
    """The caller's choice, else XKERN_BACKEND if this op has that backend, else "auto"."""
    if backend is not None:
        check_backend(backend, offered)
        return backend
    default = os.environ.get("XKERN_BACKEND") or "auto"
    one_of("XKERN_BACKEND", default, ("auto", *ALL_BACKENDS))
    return default if default in offered else "auto"


def refusal(backend: str, reason: str) -> ValueError:
    return ValueError(f"backend {backend!r} cannot serve this call: {reason}")


def log_choice(backend: str) -> None:
    _log.debug("backend %s", backend)


def choose(backend: str | None, target: Target, triton_obstacle: str | None = None) -> str:
    """The backend for an op that has just the Triton kernel and the portable path. A named one serves or raises."""
    name, reason = requested(backend), target.no_triton or triton_obstacle
    if name == "auto":
        name = "triton" if target.gpu and not reason else "portable"
    elif name == "triton" and reason:
        raise refusal(name, reason)
    log_choice(name)
    return name


def choose_with_gluon(
    backend: str | None, target: Target, gluon_obstacle: str | None, triton_obstacle: str | None = None
) -> str:
    """The same for an op that has a Gluon kernel too."""
    name = requested(backend, WITH_GLUON)
    of_target = target.no_gluon if target.arch == 90 else signature.gluon_obstacle(target.arch)
    reason = target.no_triton or of_target or triton_obstacle or gluon_obstacle
    if name == "gluon" and reason:
        raise refusal(name, reason)
    if name not in ("gluon", "auto") or reason:
        return choose(name, target, triton_obstacle)
    log_choice("gluon")
    return "gluon"
