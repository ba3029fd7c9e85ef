"""Suffix-array indices of token sequences: known text that proposes tokens, and substring search."""
