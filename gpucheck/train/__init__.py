"""Federated training. The config modules run on the launcher, and must not import torch."""
