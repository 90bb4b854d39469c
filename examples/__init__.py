"""Worked examples. Once pullback is installed, run one with `python -m pullback.examples.NAME`."""
