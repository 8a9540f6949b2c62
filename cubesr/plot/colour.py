from cubesr.imaging.stretch import fit_stretch, to_rgba

__all__ = ["shared_stretch", "to_rgba"]
shared_stretch = fit_stretch
