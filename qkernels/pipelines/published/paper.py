"""Table 2 of Delchevalerie, Frénay and Mayer (ESANN 2024): ten runs at 64³ on an A100."""

from typing import NamedTuple


class Published(NamedTuple):
    accuracy: float
    accuracy_sd: float
    seconds: float
    seconds_sd: float


SIZE, RUNS = 64, 10
TABLE_2 = {
    "organmnist3d": {
        "cnn25d": Published(0.5814, 0.0357, 234, 8),
        "cnn3d": Published(0.7244, 0.0373, 383, 4),
        "acscnn": Published(0.7152, 0.0152, 994, 4),
        "qcnn": Published(0.7214, 0.0238, 236, 7),
    },
    "nodulemnist3d": {
        "cnn25d": Published(0.8351, 0.0146, 236, 7),
        "cnn3d": Published(0.8546, 0.0196, 386, 3),
        "acscnn": Published(0.8382, 0.0282, 1030, 5),
        "qcnn": Published(0.8564, 0.0080, 239, 7),
    },
    "synapsemnist3d": {
        "cnn25d": Published(0.7051, 0.0622, 244, 8),
        "cnn3d": Published(0.8355, 0.0446, 410, 3),
        "acscnn": Published(0.7915, 0.0378, 1098, 4),
        "qcnn": Published(0.7006, 0.0319, 252, 7),
    },
}


def published(dataset: str, model: str, size: int) -> Published | None:
    return TABLE_2.get(dataset, {}).get(model) if size == SIZE else None
