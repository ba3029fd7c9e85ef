"""Benchmarks of speed and memory, compared with baseline engines and with the roofline of the hardware."""
