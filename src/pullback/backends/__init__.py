"""Code generators, which all start from the compiler's loop IR."""
