"""The process that mpirun starts for each device."""
