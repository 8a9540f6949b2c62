"""The baseline: interpolation, with nothing learnt."""

from torch import Tensor

from cubesr.nn.network import Config, Network, Prediction


class Bicubic(Network):
    revisits = 1
    halo = 2

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.bands)

    def predict(self, frames: Tensor) -> Prediction:
        return Prediction(frames[:, 0], frames.new_zeros(()))
