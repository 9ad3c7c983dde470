"""One file for each public op: the function, the checks of its arguments, and its custom op.

`common/eager.py` takes a call from there to a back end's plan, and `common/traced.py` takes one
that a compiler or a tracer is watching.

P queries, C classes, K shots, S supports, M bilinear channels, N groups. `…` is any number of
leading axes, equal on all arguments.
"""
