"""From a `Program` to loops over buffers, for any target.

`simplify` rewrites the program; `lower` turns it into the statements of `ir`; `coalesce` removes copies;
`fuse` gathers statements into loop nests, which `schedule` vectorises and divides among threads; and
`memory` places what is left of the buffers. `pipeline` runs them in that order.
"""
