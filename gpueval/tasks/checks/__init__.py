"""The mistakes that give a plausible wrong number, looked for in one way under every benchmark.

Each protocol's `check` describes its tables as `Inputs`. The checks run on the host, after the scoring, and only warn.
"""
