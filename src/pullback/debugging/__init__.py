"""`debug_nans`: `blame` knows which operation made each NaN or infinity, and `watch` sees operations and results."""
