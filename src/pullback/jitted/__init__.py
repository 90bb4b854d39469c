"""`jit`: `function` caches by `signature`, `tracing` turns a call into a program with state, and `call` runs it.

`routes` finds the arrays outside a function, and a `shortcut` lets later calls skip Python altogether.
"""
