import os

# Triton reads TRITON_INTERPRET when the kernels are imported, so test_interpreter.py runs these in a process
# of their own.
collect_ignore_glob = [] if os.environ.get("TRITON_INTERPRET") else ["test_*.py"]
