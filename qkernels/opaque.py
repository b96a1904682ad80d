"""Tells Dynamo what it must not look inside. Doing so loads Dynamo, so only compiled code imports this."""

import torch

from .dispatch import route

# Inside, it would lose the vmap rules, and take the export branch when compiling.
opaque_route = torch.compiler.allow_in_graph(route)
