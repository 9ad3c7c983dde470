"""Halves the time that Triton's interpreter takes, by skipping work that changes no result."""

import functools
from dataclasses import replace


@functools.cache
def speed_up():
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    # It works out whether each integer operation overflows, and then drops the answer.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # It patches triton.language again at every call of a device function. The launch has done so
    # for ours, and for Triton's own, such as tl.sum, once in a launch is enough.
    patch_and_call, launch = InterpretedFunction.__call__, GridExecutor.__call__
    patched = set()

    def call(function, *args, **kwargs):
        module = function.fn.__module__
        if module.startswith("toan_kernels.") or module in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(module)
        return patch_and_call(function, *args, **kwargs)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    InterpretedFunction.__call__, GridExecutor.__call__ = call, launch_afresh
