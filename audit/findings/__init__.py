"""Turns reproduced runs into passages and spans, locates the findings in the records, and writes them."""
