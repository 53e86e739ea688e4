"""The thin layer over CuPy or NumPy: allocate, fill, compare, wait."""
