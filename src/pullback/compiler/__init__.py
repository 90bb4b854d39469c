"""From a `Program` to loops over buffers, for any target.

`simplify` rewrites the program; `lower` turns it into the statements of `ir`; `coalesce` removes copies;
`fuse` gathers statements into loop nests, which `schedule` vectorises and divides among threads; and
`segments` cuts long code into functions. `pipeline` runs them in that order, and a back end asks `memory` to place
what is left of the buffers.
"""
