"""The process that gpucheck starts on each host."""
