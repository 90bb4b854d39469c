"""`jit`: `function` caches by signature, `tracing` turns a call into a program with state, and `call` runs it."""
