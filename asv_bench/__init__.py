"""Benchmarks of rlstore: the asv suite, the table of peers and the comparison of commits."""
