"""What everything else stands on. Read in this order: types, trace, primitive, program, staging, array."""
