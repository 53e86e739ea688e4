"""Reading a training config. These modules run on the launcher and must not import torch."""
