"""`debug_nans`. `blame` traces each NaN to its operation, `rules` exposes derivatives, and `watch` finds results."""
