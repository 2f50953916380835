import torch
from hypothesis import given
from hypothesis import strategies as st

from sgmcmc.chunks import Chunks


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(0, 40), st.integers(1, 30)), min_size=1, max_size=4))
def test_a_span_is_its_items_even_where_chunks_share_their_memory(length, spans):
    memory = torch.empty(length, dtype=torch.long)
    chunks = Chunks(length, lambda number: memory.copy_(number * length + torch.arange(length)))
    for start, count in spans:
        assert chunks.span(start, count).tolist() == list(range(start, start + count))
        assert chunks[start] == start
