"""Function transforms. `forward`, `reverse` and `batching` work on flat lists of values; the rest build on them."""
