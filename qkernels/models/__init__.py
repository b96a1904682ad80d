"""The four classifiers of Delchevalerie, Frénay and Mayer (ESANN 2024), and the brain autoencoders."""

from torch import nn

from .baselines import ACSCNN, CNN3D, CNN25D
from .cae import CAE3D
from .cae_template import TemplateAutoencoder
from .classifier import Classifier
from .qcnn import QCNN

__all__ = [
    "ACSCNN",
    "AUTOENCODERS",
    "CAE3D",
    "CNN3D",
    "CNN25D",
    "MODELS",
    "QCNN",
    "Classifier",
    "TemplateAutoencoder",
]

# Run folders store these names.
MODELS: dict[str, type[Classifier]] = {"qcnn": QCNN, "cnn25d": CNN25D, "cnn3d": CNN3D, "acscnn": ACSCNN}
AUTOENCODERS: dict[str, type[nn.Module]] = {"cae3d": CAE3D, "template": TemplateAutoencoder}
