"""Faults that the user can mend."""

INSTALL_EXTRA = "install the medical extra with `pip install '.[medical]'` in the qkernels source folder"


class PipelineError(Exception):
    """Its message names the value, the rule and the way out; the command line prints it with no traceback."""
