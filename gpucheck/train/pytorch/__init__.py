"""What the modes that train with PyTorch share: the device, the model and its exchange."""
