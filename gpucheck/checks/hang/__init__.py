"""Samples of a running job -> whether it moves, and which rank holds it up."""
