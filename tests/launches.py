"""Lets a test see PyTorch's launches, or stand in for them."""

import dataclasses

from torch_api._runtime.launch import launcher


def instead(launch):
    """A replacement for `framework.launcher` that calls `launch(plan, inputs)`."""

    def changed(plan, changes):
        return dataclasses.replace(plan, arguments={**plan.arguments, **changes}) if changes else plan

    return lambda plan: lambda inputs, changes=None: launch(changed(plan, changes), inputs)


def noting(note):
    """One that calls `note(plan)` before each launch."""
    return instead(lambda plan, inputs: note(plan) or launcher(plan)(inputs))
