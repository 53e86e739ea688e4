"""Snapshot + findings -> plan. Pure."""
