"""`script`: ordinary Python, turned into the loops, branches and handles that the engine already has.

`source` finds a function's syntax tree, and `rewrite` makes each of its statements and operators a call of `runtime`.
On values that are known, those calls do what Python does. On traced ones they stage:

- `regions` notes what a loop's body or a branch writes, and undoes it afterwards;
- `forms` and `meetings` pass those writes through the primitive;
- `aliases` keeps two names for one array in step, and `holders` looks for a second name for a list;
- `branches`, `loops` and `catching` are the statements, and `operators` and `access` the expressions;
- `views` and `rearranging` have NumPy's views, `lists` has lists of a traced length, and `numbers` Python's arithmetic;
- `widening` tells which floats stand for ints, for the `vectorize` of `mapping`;
- `matrices` has SciPy's sparse matrices, `stored` their entries, and `words` the texts that a run chooses;
- `prelude` and `algorithms` are library functions written in Python, which are converted as the user's are;
- `calls` sends a call to `recursion` for the user's functions, `library` for NumPy's, or `builtin` for Python's.

`function` is what users call. It passes arguments and results as `outline`s, to and from `entry`, which `jit` traces.
"""
