"""Anything that a JSON field might hold, for property tests."""

from hypothesis import strategies as st

_EDGES = st.sampled_from([0, 1, -1, 8, 0.5, 1e-320, 1e29, 1e39, 10**400, "\ud800", "\x1b[2J", "(", ".*", "q_proj"])
JSON_VALUES = st.recursive(
    _EDGES | st.none() | st.booleans() | st.integers(-4, 100) | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("q_proj.*(|)[]{},1\\", max_size=8), inner, max_size=3)
    ),
    max_leaves=4,
)
