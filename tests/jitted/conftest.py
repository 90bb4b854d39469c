import sys

import pytest


@pytest.fixture
def python_calls():
    """`python_calls(f, *args)` names the Python functions that the call runs."""

    def run(f, *args, **kwargs):
        names = []
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
        try:
            f(*args, **kwargs)
        finally:
            sys.setprofile(None)
        return names

    return run
