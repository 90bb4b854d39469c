"""Where features meet. Each function must give what CPython gives, with its loops left as loops."""

import itertools

import numpy as np
import pytest

import pullback as pb
from scripting.script_checks import assert_as_python

X = np.array([0.3, -1.2, 0.8, 2.1])


def corner(f):
    def test():
        reasons = pb.script(f).prepared((X.copy(),), {})[0].unrolled.values()
        assert [reason for reason in reasons if not reason.startswith("it goes over")] == []
        for x in (X, -X):
            assert_as_python(f, x)

    return test


@corner
def test_nested_comprehensions(x):
    for _ in range(3):
        x = np.array([[x[i] * j for i in range(4)] for j in range(4)]) @ x
    return x


@corner
def test_functions_that_a_loop_defines(x):
    total = 0.0
    for i in range(4):
        term = lambda: x[i] * total  # noqa: B023
        twice = lambda: 2 * term()  # noqa: B023
        total += 1 + twice()
    return total


@pytest.mark.parametrize("last", ["raise", "divide"])
def test_an_error_that_is_sure_to_come_waits_for_what_is_before_it(last, capsys):
    @pb.script
    def f(x):
        print(x[0])
        assert x[0] > 0
        if last == "raise":
            raise ZeroDivisionError
        return 1 / 0

    for x, kind in ((X, ZeroDivisionError), (-X, AssertionError)) * 2:
        with pytest.raises(kind):
            f(x)
        assert capsys.readouterr().out == f"{x[0]}\n"


def test_a_tuple_is_zipped_with_an_array_of_a_traced_length():
    def f(x):
        return sum(weight * value for weight, value in zip((1.0, x[0], 3.0), x[x > 0.5], strict=False))

    for x in (X, -X, abs(X) + 1):
        assert_as_python(f, x)


@corner
def test_a_generator_is_zipped(x):
    total = sum(a * b for a, b in zip(x, (v * v for v in x if v > 0), strict=False))
    for b, a in zip(map(abs, x), x[x > 0], strict=False):
        total += a * b
    return total


@corner
def test_a_list_of_minima_with_a_default(x):
    return sum([min(x * v, default=0.5) for v in x if v > 0])


def test_an_array_is_written_after_a_loop_has_listed_its_rows():
    def f(x):
        table = np.outer(x, x)
        rows = [table[i] for i in range(4)]
        table[0, 0] = 5
        return np.array(rows)

    assert_as_python(f, X)


@corner
def test_another_name_keeps_a_number_that_becomes_an_array(x):
    total, lagging = 0, np.zeros(4)
    for i in range(np.argmax(x) + 1):
        before = total
        total += x * i + 1
        lagging += before
    return total + lagging


def test_an_argument_cannot_miss_a_write_to_a_slice_that_a_branch_chose():
    def f(x):
        half = x[:2] if x[0] > 0 else x[2:]
        half[0] = 7

    with pytest.raises(TypeError, match="may share its memory"):
        pb.script(f)(X.copy())


@corner
def test_a_row_that_a_loop_or_branch_chooses_stays_a_view(x):
    table = np.outer(x, x[::-1])
    for row in table:
        if row[0] < 0:
            break
    row[1] = 7
    column = table[:, 1] if x[0] > 0 else table[:, 2]
    table += 1
    column *= row
    return table, row, column


@corner
def test_a_variable_is_unset_or_none_or_a_number(x):
    if abs(x[0]) > 0:
        best = None
        for value in x:
            if value > 1.5:
                best = value
    return -1.0 if best is None else best


@corner
def test_a_table_of_lists_keeps_its_length_through_a_search(x):
    table, j = [[x[0], 1.0], [2.0, x[1]]], 0
    while x[j] < 1:
        if x[j] > -0.5:
            table[j % 2][0] += np.sum(np.sin(x))
        j += 1
    return np.linalg.det(np.array(table))


@corner
def test_lists_are_swapped_and_started_afresh(x):
    last, row, run, total = [0.0] * 4, [0.0] * 4, [], 0.0
    for i in range(4):
        for j in range(4):
            row[j] = last[j - 1] + x[i] * j
        last, row = row, last
        run.append(x[i])
        if x[i] > 0.5:
            total += sum(run) ** 2
            run = []
    return total + sum(last)


def by_a_variable(x):
    first = chosen = [1.0]
    if x[0] < 0:
        chosen = [2.0]
    chosen[0] = 3.0
    return first[0]


def by_a_loop(x):
    chosen, total = [1.0, 2.0], 0.0
    for value in chosen:
        if x[0] < 0:
            chosen = [3.0, 4.0]
        chosen[1] = 5.0
        total += value
    return total


def by_a_default(x):
    chosen = [1.0]
    read = lambda first=chosen: first[0]
    if x[0] < 0:
        chosen = [2.0]
    chosen[0] = 3.0
    return read()


@pytest.mark.parametrize("f", [by_a_variable, by_a_loop, by_a_default])
def test_a_chosen_list_that_is_still_held_cannot_change(f):
    with pytest.raises(TypeError, match="chose between it and another"):
        pb.script(f)(X)


@corner
def test_an_inner_loop_that_is_written_out_lists_an_outer_array(x):
    total = 0.0
    while total < 30:
        total += np.sum(np.array([x for _ in range(3)]) ** 2)
    return total


def test_a_list_cannot_grow_by_a_traced_number_under_a_loop_over_it():
    def f(x):
        queue = [1.0, 2.0]
        for value in queue:
            if value * x[0] > 0:
                queue.append(-value)  # noqa: PERF401

    with pytest.raises(TypeError, match="changes its length while a loop goes over it"):
        pb.script(f)(X)


@corner
def test_a_product_reads_its_items_at_the_start(x):
    for i, value in itertools.product(range(4), x):
        x[i] += value


def test_the_lanes_of_a_gradient_skip_a_nest_that_updates_in_place():
    def f(t, times):
        grid = np.arange(324).reshape(18, 18) * t
        for _ in range(times):
            for i in range(18):
                for j in range(i):
                    grid[i, j] += 0.1 * np.sin(grid[i, (i + 1) % 18] * t)
        return grid.sum()

    slopes = pb.vmap(pb.grad(pb.script(f)))(np.ones(2), np.array([2, 0]))
    np.testing.assert_allclose(slopes, [f(1 + 1e-30j, times).imag * 1e30 for times in (2, 0)])


@corner
def test_containers_that_one_side_changes_and_the_other_replaces(x):
    row, table, items = [1.0], {"inner": {"a": 1.0}}, []
    if x[0] > 0:
        row[0] = table["inner"]["a"] = 2.0
        items += [x[1]]
    else:
        row, table, items = [1.0], {"inner": {"a": 1.0}}, []
    return x * row[0] + table["inner"]["a"] + sum(items)


@corner
def test_containers_that_a_trip_changes_and_then_replaces(x):
    state, latest, total = {"a": 1.0}, [], 0.0
    for i in range(int(x[3])):
        total += state["a"] * x[i]
        state["a"] = 2.0
        state = {"a": 2.0}
    for i in range(int(x[3])):
        latest.append(x[i])
        latest = latest[:5]
    return total + state["a"] + sum(latest)
