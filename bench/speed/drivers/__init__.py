"""Scripts that each run one engine in a subprocess, possibly in another environment and Python version.

`serve.py` loads them by path, so they cannot use relative imports, and only `native.py` may import lmextract.

Each defines a class `Driver` with a `version`, which is constructed from the configuration that `setup.py` builds. Its
`generate(prefixes, workload, length)` generates exactly `length` tokens per sequence. A baseline engine returns all
`suffixes`, ordered by prefix, and for sampling also their `logprobs`.
"""
