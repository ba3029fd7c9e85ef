"""Plans batches that fit a device, and estimates their run time."""
