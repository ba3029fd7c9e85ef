"""Benchmarks of how much the strategies, the rankers and the probe extract."""
