import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffsamp.theory import WORKS, error_order, iteration_order, theorem_1_order, theorem_2_order

dimensions, smoothness, accuracies = st.floats(1, 1e9), st.floats(1, 1e9), st.floats(1e-6, 1)


def test_each_work_at_powers_of_two():
    exponents = [math.log2(iteration_order(2**12, 2**9, 2**-6, work)) for work in WORKS]
    assert exponents == pytest.approx([15, 24, 18, 18, 17, 26])


@pytest.mark.parametrize(("L", "exponent"), [(2**3, 7), (2**9, 11), (math.inf, 12)])
def test_the_three_regimes_of_theorem_1(L, exponent):
    assert iteration_order(2**12, L, 1) == pytest.approx(2**exponent)


@given(dimensions, smoothness, accuracies, st.sampled_from(WORKS))
def test_error_is_the_inverse_of_iterations(d, L, epsilon, work):
    assert error_order(d, L, iteration_order(d, L, epsilon, work), work) == pytest.approx(epsilon)


@given(dimensions, smoothness, accuracies)
def test_theorem_2_is_stated_where_theorem_1_reaches_the_error(d, L, epsilon):
    orders = theorem_2_order(d, L, epsilon / 10)
    assert theorem_1_order(d, L, orders.iterations, orders.score_error) == pytest.approx(2 * epsilon / 10)


def test_processors_and_rounds():
    orders = theorem_2_order(2**12, 2**9, 2**-6)
    log_T = math.log(orders.iterations)
    assert (orders.processors, orders.rounds) == pytest.approx((80 * log_T ** (5 / 3), 512 * log_T**2))


@pytest.mark.parametrize(
    "arguments", [(0, 1, 1), (1, -1, 1), (1, math.nan, 1), (1, 1, 0), (1, 1, 1, "Euler")]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"must be|unknown work"):
        iteration_order(*arguments)
