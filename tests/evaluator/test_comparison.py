"""Properties of the comparison, on seeded random tensors."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PROBLEMS = st.tuples(
    st.lists(st.sampled_from([1, 2, 7, 33]), max_size=3),
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.sampled_from([1e-3, 1.0, 1e3]),
    st.integers(0, 2**31),
)
PLACES = st.integers(0, 10**6)
SPECIALS = st.sampled_from([math.nan, math.inf, -math.inf])


@pytest.fixture(scope="module")
def torch():
    """Not at the top, so that collecting the tests stays quick."""
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def comparing(torch):
    return pytest.importorskip("evaluator.judge.compare")


def drawn(torch, problem):
    """The exact result, and that rounded."""
    shape, dtype, scale, seed = problem
    exact = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * scale
    return exact, exact.to(getattr(torch, dtype))


@seeded
@given(PROBLEMS)
def test_a_rounded_result_passes_and_impostors_do_not(torch, comparing, problem):
    exact, native = drawn(torch, problem)
    assert comparing.compare(native, exact, native).passed
    assert comparing.compare(native, None, native).passed
    for impostor in (native * 0, -native, native * 1.1):
        assert not comparing.compare(impostor, exact, native).passed


@seeded
@given(PROBLEMS, PLACES, SPECIALS | st.just(None))
def test_one_wrong_element_is_found_and_named(torch, comparing, problem, place, special):
    exact, native = drawn(torch, problem)
    got, at = native.clone(), place % native.numel()
    got.view(-1)[at] += special or exact.abs().max() / 10
    found = comparing.compare(got, exact, native)
    assert not found.passed
    index = ", ".join(str(int(each)) for each in torch.unravel_index(torch.tensor(at), got.shape)) if got.dim() else ""
    assert comparing.explain("y", got, exact, native, found).startswith(f"y[{index}] is ")


@seeded
@given(PROBLEMS, PLACES, SPECIALS, SPECIALS | st.sampled_from([0.0, 6e4, -6e4]))
def test_nan_and_infinity_sit_where_the_reference_has_them(torch, comparing, problem, place, expected, given):
    exact, native = drawn(torch, problem)
    at = place % native.numel()
    exact.view(-1)[at] = native.view(-1)[at] = expected
    got = native.clone()
    got.view(-1)[at] = given
    assert comparing.compare(got, exact, native).passed == (repr(given) == repr(expected))


@seeded
@given(PROBLEMS, PLACES, st.sampled_from([math.inf, 0.0]))
def test_where_the_native_reference_overflows_either_result_passes(torch, comparing, problem, place, overflowed):
    exact, rounded = drawn(torch, problem)
    at = place % exact.numel()
    exact.view(-1)[at] = rounded.view(-1)[at] = 4 * exact.abs().max()
    native, neither = rounded.clone(), rounded.clone()
    native.view(-1)[at], neither.view(-1)[at] = overflowed, -rounded.view(-1)[at]
    verdicts = [comparing.compare(got, exact, native).passed for got in (rounded, native, neither)]
    assert verdicts == [True, True, False]


@seeded
@given(PROBLEMS, st.integers(1, 100))
def test_chunks_do_not_change_the_figures(torch, comparing, problem, chunk):
    exact, native = drawn(torch, problem)
    whole = comparing.compare(native * 1.01, exact, native)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparing, "CHUNK", chunk * 20)
        assert vars(comparing.compare(native * 1.01, exact, native)) == pytest.approx(vars(whole))


@seeded
@given(st.integers(-(2**62), 2**62), st.integers(-1, 1))
def test_integers_are_compared_exactly(torch, comparing, number, off):
    expected = torch.tensor([0, number])
    assert comparing.compare(torch.tensor([0, number + off]), expected, expected, widen=1000).passed == (off == 0)


def test_a_small_row_is_not_hidden_by_a_large_one(torch, comparing):
    exact = torch.ones(2, 64, dtype=torch.float64) * torch.tensor([[1e3], [1e-3]])
    assert not comparing.compare(exact.half() * torch.tensor([[1], [0]]), exact, exact.half()).passed


def test_a_large_error_of_the_reference_excuses_no_other_element(torch, comparing):
    exact = torch.ones(64, 64, dtype=torch.float64)
    native, got = exact.half(), exact.half()
    native[0], got[1, 1] = 0, 1.5
    assert not comparing.compare(got, exact, native).passed
