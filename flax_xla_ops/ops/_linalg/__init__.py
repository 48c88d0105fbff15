"""Matrix decompositions whose derivatives hold at repeated and zero eigenvalues."""
