"""Compiled loops and their twins in torch operations.

A module that imports Numba is itself imported only when one of its loops is about to run.
"""
