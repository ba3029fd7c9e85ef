"""The classifiers of the paper, which evaluate only the lowest-loss candidate of each example."""
