"""The CPU back end. `executable` is the way in: `emitter` writes LLVM IR, `llvm` compiles it, `runtime/` calls it."""
