import os

# Test processes share cores, where OpenMP's spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
