"""How each autoencoder is trained."""

from dataclasses import replace

from ..recipes import Optimisation

CODE_SIZE = 150  # of the default model, and of the PCA that it is judged against

# Its epochs only refine the template; `registration` and `modes` have done the rest before them.
DEFAULT = Optimisation(
    name="default",
    epochs=2,
    batch_size=2,
    learning_rate=2e-3,
    weight_decay=0.0,
    warmup=0.1,
    schedule="cosine",
    decay=None,
)
# The paper gives its network and its loss, but no optimiser or schedule. The rate is that of depth 4.
PAPER = replace(DEFAULT, name="paper", epochs=30, batch_size=1, warmup=0.05)
RECIPES = {recipe.name: recipe for recipe in (DEFAULT, PAPER)}
