"""The four classifiers of Delchevalerie, Frénay and Mayer (ESANN 2024), at about 300,000 parameters each."""

from .baselines import ACSCNN, CNN3D, CNN25D
from .classifier import Classifier
from .qcnn import QCNN

__all__ = ["ACSCNN", "CNN3D", "CNN25D", "MODELS", "QCNN", "Classifier"]

# Run folders store these names.
MODELS: dict[str, type[Classifier]] = {"qcnn": QCNN, "cnn25d": CNN25D, "cnn3d": CNN3D, "acscnn": ACSCNN}
