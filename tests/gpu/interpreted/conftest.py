import os

import pytest

# Triton reads TRITON_INTERPRET when the kernels are imported, so test_interpreter.py runs these in a process
# of their own.
collect_ignore_glob = [] if os.environ.get("TRITON_INTERPRET") else ["test_*.py"]


@pytest.fixture(autouse=True, scope="package")
def patch_the_language_once_a_launch():
    """The interpreter patches `triton.language` anew in every call of a helper, which is slow."""
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction

    launch, call, patched = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", launch_afresh)
        patch.setattr(InterpretedFunction, "__call__", call_patched)
        yield
