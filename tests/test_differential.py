"""Generated programs give the same results, order and exceptions on `multiprocessing.Pool` and on gpupool."""

import multiprocessing

import programs
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupool

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5) | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
) | st.sampled_from([..., "x" * 5000, b"y" * 70_000, range(3), {1}, ValueError])
CALLS = st.tuples(
    st.sampled_from(programs.METHODS),
    st.sampled_from(programs.FUNCTIONS),
    st.lists(VALUES, max_size=12) | st.integers(0, 300).map(range),
    st.sampled_from([list, tuple, iter]),
    st.sampled_from([None, 1, 5]),
)


def test_generated_programs_agree():
    with multiprocessing.get_context("spawn").Pool(2) as standard, gpupool.Pool(2) as ours:

        @settings(max_examples=200)
        @given(st.lists(CALLS, min_size=1, max_size=4))
        def agree(program):
            assert programs.run(ours, program) == programs.run(standard, program)

        agree()
