"""Point-to-point communication and halo exchange along a named axis."""
