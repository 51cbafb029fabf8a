"""Runs one copy of the asv suite against two source trees, and reports what changed."""
