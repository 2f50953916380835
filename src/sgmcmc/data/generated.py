"""Small generated data sets, which need no download."""

import torch

from sgmcmc.data.tensors import Split, TensorData
from sgmcmc.errors import check_count
from sgmcmc.seeds import numpy_generator


class Line(TensorData):
    """The tutorial's regression: y = −1 + 2x + noise of sd 0.5, with x uniform on [−1, 1]."""

    def __init__(self, batch_size: int = 30, size: int = 30, data_seed: int = 0) -> None:
        super().__init__(batch_size)
        check_count("size", size, least=6)  # With fewer, the flat prior's posterior has no variance.
        check_count("data_seed", data_seed, least=0)
        self.size, self.data_seed = size, data_seed
        self.schema = {"features": ["x"], "means": [0.0], "scales": [1.0], "offset": 0.0, "unit": 1.0}

    def load(self) -> dict[str, Split]:
        return {name: self._generate(name, size) for name, size in [("train", self.size), ("val", 500), ("test", 500)]}

    def _generate(self, name: str, size: int) -> Split:
        random = numpy_generator(self.data_seed, name)
        x = random.uniform(-1, 1, size)
        return Split(torch.from_numpy(x).unsqueeze(1), torch.from_numpy(random.normal(-1 + 2 * x, 0.5)))


class Blobs(Line):
    """Two classes: unit Gaussians around ±(1, 0.5), so that the true log odds are 2·x1 + x2."""

    def __init__(self, batch_size: int = 50, size: int = 200, data_seed: int = 0) -> None:
        super().__init__(batch_size, size, data_seed)
        self.schema = {"features": ["x1", "x2"], "means": [0.0, 0.0], "scales": [1.0, 1.0], "classes": ["0", "1"]}

    def _generate(self, name: str, size: int) -> Split:
        random = numpy_generator(self.data_seed, name)
        labels = random.integers(2, size=size)
        return Split(torch.from_numpy(random.normal((2 * labels[:, None] - 1) * [1, 0.5])), torch.from_numpy(labels))
