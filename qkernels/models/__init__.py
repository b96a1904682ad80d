"""The four classifiers of Delchevalerie, Frénay and Mayer (ESANN 2024), and the autoencoders of brain scans."""

from .baselines import ACSCNN, CNN3D, CNN25D
from .cae import CAE3D
from .classifier import Classifier
from .qcnn import QCNN

__all__ = ["ACSCNN", "CAE3D", "CNN3D", "CNN25D", "MODELS", "QCNN", "Classifier"]

# Run folders store these names.
MODELS: dict[str, type[Classifier]] = {"qcnn": QCNN, "cnn25d": CNN25D, "cnn3d": CNN3D, "acscnn": ACSCNN}
