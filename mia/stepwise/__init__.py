"""The default classifier, which evaluates a candidate at each of its least likely tokens."""
